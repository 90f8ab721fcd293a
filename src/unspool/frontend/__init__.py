"""A request's way into the engine and its output's way out. None of it runs on the engine's thread."""
