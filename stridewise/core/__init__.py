"""The types that the compiler and the runtime share. None needs torch or the compiler."""
