"""A home for each kernel family: its op, its problem, and what its generators share."""
