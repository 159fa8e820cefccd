"""Horovod. `horovod` is imported only once it is chosen."""
