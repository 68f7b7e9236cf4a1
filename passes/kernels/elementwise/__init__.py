"""torch's elementwise ops, as terms."""
