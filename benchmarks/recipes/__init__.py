"""The tutorial recipes as plain scripts, beside Stopwell; see docs/measurements.md."""
