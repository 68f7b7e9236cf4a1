"""Runs, measures, tunes and checks compiled programs."""
