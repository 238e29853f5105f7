"""Stopping rules, the default policy and replay. Nothing here imports a framework."""
