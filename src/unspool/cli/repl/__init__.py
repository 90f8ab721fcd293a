"""The interactive terminal for chats and rooms."""
