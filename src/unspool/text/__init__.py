"""Chat templates, detokenizing, stop strings, and parsers for reasoning and tool calls."""
