"""Tunecast under Prefect: the flows, their deployments and the command line."""
