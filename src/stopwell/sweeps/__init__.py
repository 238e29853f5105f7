"""``stopwell sweep``: search an experiment's settings on validation rows."""
