"""What happens in a run. How it happens on the devices is left to an engine."""
