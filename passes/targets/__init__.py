"""A folder for each target: its flags, repairs, refusals, static report and generators."""
