"""The checkpoint format, and the folders that hold runs."""
