"""What every layer uses: errors, whole files, a study's paths, hashes of code, settings and metrics."""
