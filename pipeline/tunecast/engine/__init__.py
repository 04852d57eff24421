"""Runs steps and their stages: keys, cache look-ups, plans and worker processes. It knows no stage by name."""
