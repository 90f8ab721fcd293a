"""Retrieval of turns that have left the context window."""
