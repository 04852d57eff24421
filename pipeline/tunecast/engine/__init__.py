"""Runs stages: keys, cache look-ups and worker processes."""
