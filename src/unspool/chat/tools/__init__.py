"""Tool calling in a chat."""
