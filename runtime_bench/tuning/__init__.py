"""The autotuner, which times candidate schedules on a device and stores the fastest."""
