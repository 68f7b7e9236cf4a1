"""Signatures, each of which describes one op by its shapes, dtype and layouts."""
