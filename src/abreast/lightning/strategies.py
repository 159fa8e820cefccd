"""Lightning's strategy classes, as the core's with other arguments."""

from typing import Any

from abreast import strategies as core
from abreast.backends.deepspeed import strategy as deepspeed
from abreast.backends.xla.strategy import XLAStrategy
from abreast.errors import ConfigurationError, require_choice
from abreast.lightning.aliases import refuse_options
from abreast.strategies import SingleDeviceStrategy, Strategy
from abreast.strategies.mesh_strategy import MeshStrategy

__all__ = [
    "DDPStrategy",
    "DeepSpeedStrategy",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "SingleDeviceStrategy",
    "Strategy",
    "XLAStrategy",
]

_ADVICE = {
    "timeout": "Use Trainer(hang_timeout=seconds).",
    "cluster_environment": "Leave it out: the cluster is detected.",
    "process_group_backend": "Leave it out: the back end follows the device.",
    "mixed_precision": "Use Trainer(precision=...).",
    "activation_checkpointing": "Use Trainer(activation_checkpointing=True).",
    "activation_checkpointing_policy": "Use Trainer(activation_checkpointing=True).",
    "broadcast_buffers": "Leave it out: ranks take rank 0's buffers when they validate.",
}
_SHARED = ("devices", "num_nodes", "sync_batchnorm", "find_unused_parameters")


def _take(owner: object, options: dict[str, Any], *names: str, ignored: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the supported options and refuse the rest. `ignored` are optimizations that the engine always makes."""
    rest = {name: value for name, value in options.items() if name not in (*names, *_SHARED, *ignored)}
    refuse_options(type(owner).__name__, {name: value for name, value in rest.items() if value is not None}, _ADVICE)
    return {name: value for name, value in options.items() if name in (*names, *_SHARED)}


class DDPStrategy(core.DDPStrategy):
    """`abreast.strategies.DDPStrategy` with Lightning's arguments.

    Args:
        start_method: "popen" runs the script on every rank. "spawn", "fork" and "forkserver" mean `ddp_spawn`.
        **options: The arguments of Abreast's class. `gradient_as_bucket_view` and `static_graph` have no effect.

    Examples:
        >>> strategy = L.strategies.DDPStrategy(find_unused_parameters=True)
        >>> L.Trainer(strategy=strategy, accelerator="cpu", devices=2).world_size
        2
    """

    def __init__(self, *, start_method: str = "popen", **options: Any) -> None:
        require_choice("start_method", start_method, ("popen", "spawn", "fork", "forkserver"))
        self.spawns = start_method != "popen"
        names = "bucket_cap_mb", "ddp_comm_hook", "ddp_comm_state"
        super().__init__(**_take(self, options, *names, ignored=("gradient_as_bucket_view", "static_graph")))


class FSDPStrategy(core.HSDPStrategy):
    """`abreast.strategies.FSDPStrategy` with Lightning's arguments.

    Args:
        auto_wrap_policy: A set of layer classes. By default, the repeated blocks.
        cpu_offload: Keep the shards in the host's memory.
        sharding_strategy: "FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD" or "NO_SHARD".
        **options: The arguments of `Strategy`. Lightning's others have no effect, or are refused with advice.

    Examples:
        >>> strategy = L.strategies.FSDPStrategy(auto_wrap_policy={nn.TransformerEncoderLayer})
        >>> L.Trainer(strategy=strategy, accelerator="cpu", devices=4).data_world_size
        4
    """

    name = "fsdp"

    def __init__(
        self,
        *,
        auto_wrap_policy: Any = None,
        cpu_offload: Any = False,
        sharding_strategy: Any = "FULL_SHARD",
        **options: Any,
    ) -> None:
        how = str(getattr(sharding_strategy, "name", sharding_strategy))
        require_choice("sharding_strategy", how, ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"))
        classes = getattr(auto_wrap_policy, "keywords", {}).get("transformer_layer_cls", auto_wrap_policy)
        if callable(classes) or not isinstance(classes, set | frozenset | list | tuple | None):
            raise ConfigurationError(
                "auto_wrap_policy takes a set of classes here. Without it, repeated blocks are found."
            )
        self._is_hybrid = how == "HYBRID_SHARD"
        super().__init__(
            shard_size=1 if how == "NO_SHARD" else None,
            wrap_policy=classes,
            cpu_offload=bool(getattr(cpu_offload, "offload_params", cpu_offload)),
            reshard_after_forward=how != "SHARD_GRAD_OP",
            **_take(self, options, ignored=("state_dict_type", "use_orig_params", "limit_all_gathers")),
        )

    def default_shard_size(self, data_size: int, job: Any) -> int:
        return super().default_shard_size(data_size, job) if self._is_hybrid else data_size


class ModelParallelStrategy(MeshStrategy):
    """FSDP with tensor parallelism. The axes of `self.device_mesh` are named "shard" and "tensor".

    Args:
        data_parallel_size: How many ranks the weights are sharded over. "auto" is all that are left.
        tensor_parallel_size: How many ranks a layer is split over. "auto" is every device of a node.
        **options: The arguments of `Strategy`. `save_distributed_checkpoint` has no effect.

    Examples:
        >>> strategy = L.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
        >>> L.Trainer(strategy=strategy, accelerator="cpu", devices=4).data_world_size
        2
    """

    def __init__(
        self, data_parallel_size: int | str = "auto", tensor_parallel_size: int | str = "auto", **options: Any
    ) -> None:
        shard, tensor = (None if size == "auto" else int(size) for size in (data_parallel_size, tensor_parallel_size))
        super().__init__(
            shard_size=shard, tensor_size=tensor, **_take(self, options, ignored=("save_distributed_checkpoint",))
        )


class DeepSpeedStrategy(deepspeed.DeepSpeedStrategy):
    """`abreast.strategies.DeepSpeedStrategy`, which refuses Lightning's other arguments with advice.

    Args:
        **options: The arguments of Abreast's class. Any other setting goes in DeepSpeed's `config`.

    Examples:
        >>> L.strategies.DeepSpeedStrategy(stage=2, offload_optimizer=True).name
        'deepspeed_stage_2_offload'
    """

    def __init__(self, **options: Any) -> None:
        names = "stage", "offload_optimizer", "offload_parameters", "config"
        rest = {name: value for name, value in options.items() if name not in (*names, *_SHARED)}
        refuse_options(type(self).__name__, rest, "Put it in DeepSpeed's own config.")
        super().__init__(**options)
