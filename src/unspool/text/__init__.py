"""Text on its way in and out: chat templates, stop strings, whole characters."""
