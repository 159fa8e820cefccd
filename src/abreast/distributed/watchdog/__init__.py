"""Ending a job whose ranks have stopped getting anywhere, with a report of where each one is."""
