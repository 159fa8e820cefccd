"""The Session, which owns all the state of a run."""
