"""Joining what the ranks log."""
