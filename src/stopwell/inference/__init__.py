"""A stored model, and predictions from it."""
