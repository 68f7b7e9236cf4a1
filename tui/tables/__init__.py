"""What each table holds: its rows, columns and groups."""
