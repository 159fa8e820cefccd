"""Running any optimizer on a model that is divided among ranks."""
