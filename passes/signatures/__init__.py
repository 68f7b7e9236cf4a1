"""Problems described by shape and memory order."""
