"""Reading users' data files as a stream of rows, each of which knows where it stands."""
