"""The reduction family, which covers reductions, scans and norms by writing them as terms."""
