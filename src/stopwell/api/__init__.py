"""`stopwell.fit` and `stopwell.Study`: the commands' functions, with pandas objects in place of files and text."""
