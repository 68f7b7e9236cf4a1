"""One reader for each workload format."""
