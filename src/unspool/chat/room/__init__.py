"""Group chats with several characters."""
