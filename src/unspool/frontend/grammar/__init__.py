"""The grammar of a whole reply: free reasoning, then the constrained answer or tool calls in the family's format."""
