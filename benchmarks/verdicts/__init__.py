"""How often the gate passes a planted collapse, and how often it fails a change of seed alone."""
