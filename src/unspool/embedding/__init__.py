"""Embedding and reranking models, for texts of any length."""
