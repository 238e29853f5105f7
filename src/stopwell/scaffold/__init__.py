"""`stopwell init`: inferred params, default portfolios, and the files that it writes."""
