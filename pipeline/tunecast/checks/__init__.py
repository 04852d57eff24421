"""What shows that a GGUF is the model that was trained."""
