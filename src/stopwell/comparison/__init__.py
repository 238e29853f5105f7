"""Paired tests between two results, their verdicts, and model selection."""
