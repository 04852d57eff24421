"""Finds and fetches what a config names: models, adapters and data files."""
