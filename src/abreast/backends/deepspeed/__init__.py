"""DeepSpeed's ZeRO. `deepspeed` is imported only once it is chosen."""
