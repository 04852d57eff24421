"""Tokenizers and chat templates, read from any library generation and written in one pinned form."""
