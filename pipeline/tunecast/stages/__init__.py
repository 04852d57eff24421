"""One module for each stage. A stage's fields are its inputs, and its cache key."""
