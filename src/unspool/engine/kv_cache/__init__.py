"""Bookkeeping for the backend's KV cache: prefix caching, context shifting and swapping."""
