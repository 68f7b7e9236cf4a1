"""Where programs run: a file for each kind of device, which opens it, calls and clocks."""
