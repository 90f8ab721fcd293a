"""Documents that a conversation can search: reading them, and their text with its places."""
