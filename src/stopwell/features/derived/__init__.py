"""Features that are derived from several columns of a table, and the search that selects them."""
