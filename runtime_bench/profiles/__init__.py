"""Profiles: the data model, its store and its reports. Needs neither torch nor IREE."""
