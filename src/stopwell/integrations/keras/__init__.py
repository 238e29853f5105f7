"""Early stopping for Keras: its callbacks, and the weights, validation and checkpoints behind them."""
