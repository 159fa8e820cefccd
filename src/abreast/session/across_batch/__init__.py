"""Losses that see the whole global batch, computed with the memory of one micro-batch."""
