"""Chats and rooms: histories that outlive the window."""
