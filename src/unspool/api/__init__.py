"""`load` and `Model`, the library's entry points."""
