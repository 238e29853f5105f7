"""The encoding of each series' own past."""
