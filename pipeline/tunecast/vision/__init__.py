"""Images: how they are kept, how each family takes them, and how they travel inside token ids."""
