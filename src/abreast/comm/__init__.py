"""Communicators: for one process, and on `torch.distributed`."""
