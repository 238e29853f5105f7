"""Tables, from `stopwell init` with no edit, beside AutoGluon."""
