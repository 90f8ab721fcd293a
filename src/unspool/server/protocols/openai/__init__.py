"""OpenAI's API."""

from unspool.server.protocols.openai.routes import router

__all__ = ["router"]
