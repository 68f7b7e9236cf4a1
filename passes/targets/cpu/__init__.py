"""The CPU backend and its kernel generators, which compile through LLVM."""
