"""Users' data from `stopwell init` to a result, beside the scripts of peers; see docs/measurements.md."""
