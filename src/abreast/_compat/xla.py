"""torch_xla's sharding state and its fused Adam. Importing this imports torch_xla."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch_xla
from torch import Tensor
from torch_xla.amp.syncfree._functional import adam_step as adam_step
from torch_xla.core import xla_model

# After `adam_step`, makes the views of a parameter show its new values.
commit_update = torch._functionalize_commit_update

# What torch's activation checkpointing looks for as `torch.xla`, to draw the same masks in a block's second pass.
DEVICE_MODULE = SimpleNamespace(
    _initialized=True,
    device=lambda _: nullcontext(),
    get_rng_state=lambda *_: xla_model.get_rng_state(),
    set_rng_state=lambda state, *_: xla_model.set_rng_state(state),
)


def is_sharded(tensor: Tensor) -> bool:
    return "devices" in torch_xla._XLAC._get_xla_sharding_spec(tensor)


def is_spmd_choice_final() -> bool:
    """True once a tensor has been put on a device."""
    return bool(torch_xla._XLAC._xla_get_spmd_config_is_locked())
