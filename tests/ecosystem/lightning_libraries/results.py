import os

import torch

QUIET = {"accelerator": "cpu", "enable_progress_bar": False}


def keep(model, **figures):
    if os.environ.get("RANK", "0") == "0":
        weights = {name: value.detach() for name, value in model.named_parameters()}
        torch.save(weights | {name: torch.as_tensor(value) for name, value in figures.items()}, os.environ["RESULT"])
