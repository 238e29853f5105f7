"""Every built-in metric: `registry` holds its properties, and the other modules compute and format its values."""
