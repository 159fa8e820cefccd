"""Trial runs of a user's own job: to check it, and to find a learning rate or a batch size."""
