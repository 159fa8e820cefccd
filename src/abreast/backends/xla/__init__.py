"""XLA's devices, driven from one process. `torch_xla` is imported only once it is chosen."""
