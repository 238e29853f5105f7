"""Each mirror shows one kind of record in MLflow, through the interface in `base.py`."""
