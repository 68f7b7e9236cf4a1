"""The sessions, staging buffers and timing that all GPU devices share."""
