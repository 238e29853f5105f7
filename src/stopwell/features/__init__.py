"""Encodings from raw rows to model inputs. They are fitted on training rows alone, and saved with the model."""
