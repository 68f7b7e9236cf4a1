"""The backends, a folder for each: IREE's flags, repairs, checks, static report and generators."""
