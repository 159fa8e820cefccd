"""A run's state on its way into checkpoints, and back."""
