"""What one request may ask for. docs/limits.md lists these."""

from unspool.server.errors import APIError

BODY_BYTES = 2**25
TEXT_CHARACTERS = 2**22
NESTING = 64
MESSAGES = 100_000
IMAGES = 64
CHOICES = 64
"""Prompts times `n`."""
BEAMS = 16
ALTERNATIVES = 20
STRINGS = {"stop": 256, "banned": 4096, "choices": 4096, "dry_sequence_breakers": 256}
STRING_CHARACTERS = 1024
SCHEMA_CHARACTERS = 2**17
"""For a schema, a grammar, a regular expression, or all tools together."""
STALLED_SECONDS = 30.0
"""How long a client may send or read nothing before it is dropped."""


def at_most(count: int, limit: int, param: str, unit: str) -> None:
    if count > limit:
        raise APIError(f"{param} has {count:,} {unit}, and the limit is {limit:,}. Send less.", param)
