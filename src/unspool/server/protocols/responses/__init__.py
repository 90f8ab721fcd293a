"""OpenAI's Responses API."""

from unspool.server.protocols.responses.routes import router

__all__ = ["router"]
