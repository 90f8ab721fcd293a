"""Sampling settings as files: Unspool's TOML, and other tools' formats."""
