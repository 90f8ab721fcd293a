"""What stays in the context and what leaves it. Pure functions over lengths."""
