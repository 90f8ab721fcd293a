"""The day on which a message was said, in words."""

import re
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

from unspool.chat.message import Message

_TIME_OF_DAY = re.compile(r"(?i)(\bat )?\b\d{1,2}:\d\d(:\d\d)?( ?[ap]\.?m\b\.?)?( on\b)?")


@lru_cache(maxsize=256)
def _parsed_day(when: str | float) -> date | str:
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(when, str):
            return datetime.fromisoformat(when).date()
        return date.fromtimestamp(when / 1000 if when > 1e11 else when)  # JavaScript counts milliseconds
    return " ".join(_TIME_OF_DAY.sub("", when).split()).strip(" ,") if isinstance(when, str) else ""


def day_of(message: Message) -> str:
    """Empty if it is unknown, or today."""
    day = _parsed_day(when) if (when := message.time or message.created) else ""
    return day if isinstance(day, str) else "" if day == date.today() else f"{day.day} {day:%B %Y}"
