"""Helpers that know nothing of language models: files, tables, images, the machine."""
