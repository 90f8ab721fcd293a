"""Conversations on disk: JSON files, the SQLite store, and snapshots of the KV cache."""
