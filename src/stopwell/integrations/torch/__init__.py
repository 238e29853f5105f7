"""Early stopping for PyTorch: in a hand-written loop, in Lightning and in Hugging Face's Trainer."""
