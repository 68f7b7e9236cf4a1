"""Verification and timing."""
