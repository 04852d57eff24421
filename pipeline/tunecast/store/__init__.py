"""The content-addressed store that holds what every stage made."""
