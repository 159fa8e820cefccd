"""What a call has changed on rank 0, for a caller that was not one of the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._compat.fsdp import is_marker
from abreast._compat.modules import child_table, non_persistent_buffers
from abreast.errors import TrainingError, listed, warn
from abreast.launch.payload import Received
from abreast.metrics.objects import is_metric
from abreast.parallel.layout import ATTRIBUTE, is_sharded, layout_of
from abreast.session.checkpointing.snapshot import switches_of
from abreast.utils.nested import leaves
from abreast.utils.randomness import CPU, preserved_random_state

_NOT_THE_USERS = {*vars(nn.Module()), "_trainer_link", ATTRIBUTE}


@dataclass
class WorkerResult:
    weights: dict[str, Any]
    switches: dict[str, dict[str, bool]]
    # Each layer that the caller has too, with the layers in it now. None where these are sharded.
    layers: list[tuple[nn.Module, dict[str, Any]]] | None
    attributes: list[tuple[object, dict[str, Any]]]
    left_out: list[str]
    # On submodules, only `bool`, `int`, `float` and `str` attributes are copied back, and only if the model was not
    # sharded. The others may refer to the rank's own weights.
    inner_values: dict[str, dict[str, Any]]

    @staticmethod
    def of(module: nn.Module, weights: dict[str, Any], others: Sequence[object], received: Received) -> "WorkerResult":
        """On rank 0. The attributes of `others`, such as callbacks, come back as the module's do."""
        obstacle_to = received.obstacle_to
        result = WorkerResult(weights, switches_of(module), None, [], [], {})
        layers = [(layer, dict(child_table(layer))) for layer in module.modules() if child_table(layer)]
        # Those of a sharded layer, such as its number of heads, may be true only of one rank's part.
        if not is_sharded(module) and layout_of(module) is None:
            result.layers = layers if obstacle_to(layers) is None else None
            result.inner_values = {
                path: {name: value for name, value in vars(layer).items() if _is_plain(name, value)}
                for path, layer in module.named_modules()
                if not is_metric(layer) and not _has_a_cache(layer)
            }
        for owner in module, *others:
            own = {name: value for name, value in vars(owner).items() if owner is not module or _is_users(name)}
            stuck = {name: obstacle for name, value in own.items() if (obstacle := obstacle_to(value)) is not None}
            result.attributes.append((owner, {name: value for name, value in own.items() if name not in stuck}))
            result.left_out += [f"{type(owner).__name__}.{n} ({why})" for n, why in stuck.items() if n[0] != "_"]
        return result

    def apply_to(self, module: nn.Module) -> None:
        for layer, inner in self.layers or ():
            child_table(layer).update(inner)
        try:
            self._load_weights(module)
        finally:
            for owner, attributes in self.attributes:
                for name, value in attributes.items():
                    _assign(owner, name, value)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(self.switches["requires_grad"].get(name, parameter.requires_grad))
        for name, layer in module.named_modules():
            vars(layer).update(self.inner_values.get(name, {}))
            layer.training = self.switches["training"].get(name, layer.training)
        if self.left_out:
            warn(f"These cannot be brought back from rank 0, and are as before the call: {listed(self.left_out)}.")

    @torch.no_grad()
    def _load_weights(self, module: Any) -> None:
        try:
            if self.weights.keys() - module.state_dict().keys():
                with preserved_random_state(CPU):
                    module.configure_model()
            current = module.state_dict(keep_vars=True)
            for name, value in self.weights.items():
                own: Any = current.get(name)
                # A call leaves the model in its precision, and a buffer may have grown.
                fixed = isinstance(own, Tensor) and not is_lazy(own) and not own.is_meta
                if fixed and (own.dtype, own.shape) != (value.dtype, value.shape):
                    own.data = torch.empty_like(value, device=own.device)
            # Not strict, since bitsandbytes gives its scales in the `state_dict`, and does not take them back.
            module.load_state_dict(self.weights, strict=False, assign=any(p.is_meta for p in module.parameters()))
            if unmatched := self.weights.keys() ^ module.state_dict().keys():
                raise RuntimeError(f"only one of them has {listed(sorted(unmatched), 3)}")
        except Exception as error:
            raise TrainingError(
                f"The call has finished, but its weights do not fit into this process's model ({error}). Layers that "
                "were sharded are built again here by configure_model, with no device mesh. Load the run's "
                "checkpoint, or train from a script."
            ) from error


def _is_users(name: str) -> bool:
    return name not in _NOT_THE_USERS and not is_marker(name)


def _has_a_cache(layer: nn.Module) -> bool:
    """Tensors that do not come back, and that its numbers may describe."""
    own = [value for name, value in vars(layer).items() if _is_users(name)]
    return bool(non_persistent_buffers(layer)) or any(isinstance(leaf, Tensor) for leaf in leaves(own))


def _is_plain(name: str, value: Any) -> bool:
    return _is_users(name) and type(value) in (bool, int, float, str)


def _assign(owner: object, name: str, value: Any) -> None:
    """In place where it can be, since the caller may hold the list that it gave a callback to fill."""
    before: Any = vars(owner).get(name)
    if {type(before), type(value)} in ({list}, {dict}, {set}):
        before.clear()
        (before.extend if isinstance(before, list) else before.update)(value)
    else:
        vars(owner)[name] = value
