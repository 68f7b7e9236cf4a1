"""`stridewise check`: verifies every kind of kernel on one device, and times it beside torch."""
