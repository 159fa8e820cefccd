"""Tools that run or read a job for its user: `check`, the finders and the report."""
