"""Runs PTX on the host."""
