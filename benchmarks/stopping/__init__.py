"""Stopping policies compared on eight tasks; see docs/measurements.md."""
