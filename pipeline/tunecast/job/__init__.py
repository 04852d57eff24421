"""The job from top to bottom: which stages run, in what order, on what inputs."""
