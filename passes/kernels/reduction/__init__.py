"""Reductions, scans and norms: one family, whose formulas are terms."""
