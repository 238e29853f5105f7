"""params.yaml as a whole, and the plans that decide what reruns."""
