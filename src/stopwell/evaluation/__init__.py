"""Results and submissions."""
