"""Metrics that score a generated text."""
