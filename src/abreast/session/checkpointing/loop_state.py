"""What the loop on top of a Session adds to its checkpoints."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from torch import Tensor

from abreast._compat.dtensor import is_distributed
from abreast.checkpoint.format import tree
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.shards import LocalShards
from abreast.engine.base import EngineState
from abreast.session.checkpointing.policy import CheckpointPolicy


class LoopState:
    """The Trainer adds its callbacks and hooks, and a hand-written loop its tracked objects."""

    # Whether code runs between a resume and the first update that may overwrite what was restored.
    has_start_hooks = False

    def __init__(self, model_arguments: Callable[[], dict[str, Any]] = dict) -> None:
        # Gives what is needed to build the model again.
        self.model_arguments = model_arguments

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Sections of the manifest, by name. Rank 0's are saved."""
        return {}

    def restore(self, checkpoint: Checkpoint, engine: EngineState) -> None:
        """Read those sections back."""

    def saved_state_of(self, policy: CheckpointPolicy, manifest: Mapping[str, Any]) -> Any:
        """The node in which a manifest holds the policy's own state, if any."""


def read_like(current: Any, checkpoint: Checkpoint, node: Any, engine: EngineState) -> Any:
    """A stored `state_dict`, whose tensors are sharded where those of `current` are."""
    return checkpoint.decode(node, _sharded_places(node, current, engine))


def _sharded_places(node: Any, current: Any, engine: EngineState) -> dict[str, tuple[Tensor, LocalShards]]:
    """Where an object holds a sharded tensor, such as an average of the weights, it gets one like it back."""
    if isinstance(current, LocalShards) and (key := tree.key_of(node)) is not None:
        # Read in place.
        return {key: (cast(Tensor, current), current)}
    if isinstance(current, Tensor):
        key, held = tree.key_of(node), engine.held(current)
        if key is None or (held.is_full and not is_distributed(current)):
            return {}
        blank = engine.blank(current, current.dtype)
        return {key: (blank, engine.held(blank))}
    if isinstance(node, dict) and "items" in node and tree.TAG in node:
        node = (
            {k: v for k, v in node["items"] if isinstance(k, str | int)}
            if isinstance(current, Mapping)
            else node["items"]
        )
    if isinstance(current, Mapping) and isinstance(node, dict):
        pairs = [(node[key], value) for key, value in current.items() if key in node]
    else:
        pairs = (
            list(zip(node, current, strict=False))
            if isinstance(node, list) and isinstance(current, list | tuple)
            else []
        )
    return {key: place for pair in pairs for key, place in _sharded_places(*pair, engine).items()}
