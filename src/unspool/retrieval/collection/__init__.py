"""Collections: files and folders, indexed once in an SQLite file for any number of chats."""

from unspool.retrieval.collection.collection import Collection, collection_names
from unspool.retrieval.collection.updating import Update

__all__ = ["Collection", "Update", "collection_names"]
