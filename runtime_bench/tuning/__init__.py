"""Races candidate schedules on a device."""
