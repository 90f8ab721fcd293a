"""What one request may ask for, and the shape of a refusal."""

import json
import re
from typing import Any

from starlette.responses import Response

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

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class Json(Response):
    """As ASCII, so that even half a surrogate pair quoted from a request can be sent."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


class APIError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status)
        return Json(self.body(), self.status, headers)


def at_most(count: int, limit: int, param: str, unit: str) -> None:
    if count > limit:
        raise APIError(f"{param} has {count:,} {unit}, and the limit is {limit:,}. Send less.", param)


def parse_body(body: bytes) -> dict[str, Any]:
    """The depth is checked first, since everything after it recurses."""
    brackets, depth = _STRING.sub(b"", body).translate(None, _NOT_BRACKETS), 0
    at_most(len(brackets), 20 * MESSAGES, "The body", "brackets")
    for bracket in brackets:
        depth += 1 if bracket in b"[{" else -1
        if depth > NESTING:
            raise APIError(f"The body is nested more than {NESTING} deep, which is the limit. Use $ref in schemas.")
    try:
        document = json.loads(body.decode("utf-8-sig"))
    except ValueError as error:
        raise APIError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise APIError("The body must be a JSON object.")
    return document
