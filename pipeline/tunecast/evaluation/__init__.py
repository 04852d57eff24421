"""Asks any model for answers, scores them, and compares two models. docs/verdict.md has the method."""
