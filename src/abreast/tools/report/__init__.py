"""One HTML page on what runs have left in their folders."""
