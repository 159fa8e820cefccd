"""Lightning's own Trainer, with a strategy that holds a Session and with Abreast's loops.

The Trainer still sets a call up, calls the hooks around the loops, reduces metrics and makes checkpoints. Every rank
sees the run as one process would: the whole loader's length, each batch's own index, and all ranks' metrics.
"""
