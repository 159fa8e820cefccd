"""Summing gradients over ranks."""
