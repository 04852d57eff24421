"""A larger model that makes rows, and judges answers."""
