"""Base weights and adapters, in torch."""
