"""Makes compiled programs callable: checks arguments, resolves dynamic shapes and runs sessions."""
