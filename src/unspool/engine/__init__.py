"""The one loop that every request runs in. See docs/architecture.md."""
