"""The bundle and tuning file formats, and the upgrades of what earlier releases wrote."""
