"""Datasets: reading files, column types, modalities, loading and splitting."""
