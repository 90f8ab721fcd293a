"""The transformers backend: any causal model that transformers can run."""
