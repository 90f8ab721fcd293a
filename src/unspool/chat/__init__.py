"""Chats and rooms: conversations whose history outlives the context window."""
