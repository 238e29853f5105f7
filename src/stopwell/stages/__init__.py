"""One module for each DVC stage, with the entry point `run`, and the code that launches the stages."""
