"""The widgets of the dashboard. They show what they are given, and read no files."""
