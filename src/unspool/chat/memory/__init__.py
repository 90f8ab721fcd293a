"""What brings back text that is outside the window: recall, the search of documents, and the summary."""
