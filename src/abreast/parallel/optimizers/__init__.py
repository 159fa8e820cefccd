"""Running any optimizer on a model that is sharded over ranks."""
