"""torch's elementwise ops as terms: the scalar expressions of `passes/ir/terms.py`."""
