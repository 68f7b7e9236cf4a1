"""Profiles, the saved results of a run: their data model, their store and their reports.

Nothing in this package imports torch or IREE.
"""
