"""The check that a caller's value is text."""

from unspool.errors import InputError


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be text, not {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} has an undecodable byte at character {error.start}. Pass valid Unicode.") from None
    return text
