"""The stages that ship with Unspool, grouped by what they do."""
