"""Devices, tensor exchange and the callable kernel."""
