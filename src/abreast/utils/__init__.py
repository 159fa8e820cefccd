"""Small helpers that know nothing of ranks or runs."""
