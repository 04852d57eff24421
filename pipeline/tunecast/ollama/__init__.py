"""Modelfiles that reproduce training, and the check in a running Ollama."""
