"""`stopwell diff`: what a change did to the results, from the files that git holds."""
