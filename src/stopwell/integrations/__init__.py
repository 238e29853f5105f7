"""Adapters that bring early stopping to a user's Keras, PyTorch, Lightning or Trainer code."""
