"""Engines run one update on a strategy's devices: the passes, the reduction and the optimizer step."""
