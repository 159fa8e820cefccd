"""Context parallelism: each rank runs the blocks on its own part of every sequence."""
