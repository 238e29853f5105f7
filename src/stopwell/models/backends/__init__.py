"""One backend per framework, which builds a model, takes training steps, predicts, and gets and sets weights."""
