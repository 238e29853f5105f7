"""What Stopwell stores, as types, with the versions and migrations of their formats."""
