"""What a run is told to do: the settings, and how they are read."""
