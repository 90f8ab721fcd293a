"""A run's result, and the files that are written from it."""
