"""Model-agnostic explanations, which perturb the raw inputs and measure the change in the predictions."""
