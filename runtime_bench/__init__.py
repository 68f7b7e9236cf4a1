"""Runs and measures compiled programs."""
