"""What torch's optimizers and schedulers keep to themselves."""

from torch.optim import Optimizer


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning that it was stepped before its optimizer."""
    vars(optimizer)["_opt_called"] = True
