"""Tunecast beside the hand recipe. docs/performance.md has the method and the current figures."""
