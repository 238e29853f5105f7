"""The features of a table. A dataset of texts is a table of one column."""
