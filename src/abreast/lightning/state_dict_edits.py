"""What `on_save_checkpoint` and `on_load_checkpoint` do to `checkpoint["state_dict"]`.

A checkpoint holds all weights whatever the hooks do, so that a resume is exact. Their edits are stored beside those.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from abreast.errors import ConfigurationError, listed
from abreast.parallel.layout import is_sharded
from abreast.parallel.zero3 import shape_of

# Where hooks have removed or renamed weights: the model's own name for each that they have kept.
_KEPT = "abreast.kept_weights"


def weights_for_hooks(module: nn.Module) -> dict[str, Any]:
    """No rank has a sharded model's values, so its hooks get tensors on the meta device."""
    if not is_sharded(module):
        return module.state_dict()
    tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name: torch.empty(shape_of(each), dtype=each.dtype, device="meta") for name, each in tensors}


def keep_only_edits(checkpoint: dict[str, Any], given: Mapping[str, Any]) -> None:
    """After the hooks, which were `given` these weights."""
    names, edited = {id(value): name for name, value in given.items()}, checkpoint.get("state_dict", {})
    checkpoint["state_dict"] = made = {name: value for name, value in edited.items() if id(value) not in names}
    kept = {name: names[id(value)] for name, value in edited.items() if name not in made}
    if computed := [name for name, value in made.items() if isinstance(value, Tensor) and value.is_meta]:
        raise _needs_values("on_save_checkpoint", computed)
    if made or kept != {name: name for name in given}:
        checkpoint[_KEPT] = kept


def apply_edits(checkpoint: dict[str, Any], weights: Mapping[str, Any]) -> None:
    """Make `checkpoint["state_dict"]` what the saving hooks left."""
    kept = checkpoint.pop(_KEPT, None)
    if kept is None:
        checkpoint["state_dict"] = dict(weights)
    else:
        found = {name: weights[own] for name, own in kept.items() if own in weights}
        checkpoint["state_dict"] = found | checkpoint["state_dict"]


def load_edits(module: nn.Module, checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """After the loading hooks, in a Trainer call. The weights have been loaded already."""
    own = weights_for_hooks(module)
    changed = {n: v for n, v in checkpoint.get("state_dict", {}).items() if n in own and v is not given.get(n)}
    if not is_sharded(module):
        module.load_state_dict(changed, strict=False)
    elif computed := [name for name, value in changed.items() if not any(value is each for each in given.values())]:
        raise _needs_values("on_load_checkpoint", computed)


def _needs_values(hook: str, names: list[str]) -> ConfigurationError:
    return ConfigurationError(
        f"{hook} computes {listed(names)} in checkpoint['state_dict'], but no rank has a sharded model's weights. Use "
        "'ddp', or import Lightning itself and run the script with `abreast run --replace-trainer`."
    )
