"""The Trainers of transformers and TRL, with Abreast's loop in place of their epochs and their evaluation loop.

On each rank, Accelerate believes that it is alone, and while it trains the Trainer believes so too: it accumulates the
micro-batches of all ranks. So the library's own arithmetic is that of one process, and the Session shares the work.
"""
