"""The engine for XLA, which records a graph and runs it where the engine says.

An update is one graph for each micro-batch, the last of which has the norm and Adam's step too. Any other optimizer's
step is a graph of its own. So the number of graphs depends on the batches' shapes, and not on how many make an update.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor, nn
from torch.optim import Optimizer
from torch_xla.core import xla_model
from torch_xla.distributed import spmd

from abreast._compat.xla import DEVICE_MODULE, is_sharded
from abreast.backends.xla import adam
from abreast.backends.xla.batchnorm import correct_running_variances
from abreast.checkpoint.shards import LocalShards
from abreast.config import Settings
from abreast.data.batch import GlobalBatch
from abreast.distributed.communicator import Communicator
from abreast.engine.base import StepResult, Steps
from abreast.engine.reduce.base import Gradients, values_of
from abreast.engine.replicated import ReplicatedEngine
from abreast.engine.spec import spec_of
from abreast.engine.state import TorchState
from abreast.errors import ConfigurationError, listed
from abreast.parallel.blocks import repeated_blocks, sparse_weights
from abreast.parallel.placement import refuse_to_replicate
from abreast.utils.nested import leaves, map_leaves, moved
from abreast.utils.optimizers import Optimization, parameters_of

_AXIS = "data"
_HOST = torch.device("cpu")


class _LazyGradients(Gradients):
    def __init__(self, parameters: list[Tensor], *, automatic: bool) -> None:
        super().__init__(parameters)
        self._automatic = automatic

    def backward(self, loss: Tensor, *, final: bool, **options: Any) -> None:
        super().backward(loss, final=final, **options)
        # An update's last pass shares its graph with the norm.
        if not (final and self._automatic):
            # In the middle of a user's step, tensors that a later backward pass needs must stay in the graph's reach.
            torch_xla.sync(reset_scope=False)

    def norm(self, parameters: Sequence[Tensor]) -> float:
        norm = self.norm_on_device(parameters, torch_xla.device())
        torch_xla.sync(reset_scope=False)
        return float(norm.cpu())

    def norm_on_device(self, parameters: Sequence[Tensor], device: torch.device) -> Tensor:
        values = values_of(parameters)
        if not values:
            return torch.zeros((), device=device)
        # A TPU has no float64, so that is only for gradients which are in it.
        dtype = torch.float64 if any(value.dtype == torch.float64 for value in values) else torch.float32
        return torch.stack([value.to(dtype).square().sum() for value in values]).sum().sqrt()


class _HostState(TorchState):
    """Through copies on the host, since each write to a part of an XLA tensor would be a graph of its own."""

    engine: "XLAEngine"

    def weights(self) -> dict[str, Any]:
        self._copies: dict[Tensor, LocalShards] = {}
        return super().weights()

    def weight_shards(self, name: str, tensor: Tensor) -> LocalShards:
        return self._copies.setdefault(tensor, self.held(tensor))

    @torch.no_grad()
    def weights_loaded(self) -> None:
        for tensor, local_shards in self._copies.items():
            tensor.copy_(local_shards.shards[0].values.to(tensor.device))
        self.engine.shard_weights()

    def held(self, tensor: Tensor, parameter: Tensor | None = None) -> LocalShards:
        return LocalShards.full(tensor.cpu())

    def blank(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.zeros(parameter.shape, dtype=dtype, device=_HOST)


class XLAEngine(ReplicatedEngine):
    def __init__(
        self, module: nn.Module, comm: Communicator, settings: Settings, devices: int, *, shard: bool, strict: bool
    ) -> None:
        if settings.compile or spec_of(module).compiler:
            raise ConfigurationError("XLA compiles every step by itself, so torch.compile has no place. Leave it out.")
        if sparse := sparse_weights(module):
            raise ConfigurationError(f"XLA has no sparse gradients, which these layers ask for: {listed(sparse)}.")
        refuse_to_replicate(module, max(2, devices))
        # BatchNorm sees the whole micro-batch, however many devices it is split over.
        super().__init__(module, comm, settings, sync_batchnorm=False, strict=strict)
        self._mesh = spmd.Mesh(list(range(devices)), (devices,), (_AXIS,)) if devices > 1 else None
        self._shard = shard and devices > 1
        self.state = _HostState(self)
        self._handles: list[Any] = []
        self._steps_on_device = False
        self.shard_weights()
        if self._shard:
            blocks = repeated_blocks(module).values()
            self._handles = [block.register_forward_hook(self._keep_split_by_sample) for block in blocks]

    def prepare_batch(self, batch: Any) -> Any:
        if self._mesh is None:
            return super().prepare_batch(batch)
        return map_leaves(self._upload, moved(batch, _HOST, self.precision.dtype))

    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        if any(group.get("fused") for optimizer in optimization.optimizers for group in optimizer.param_groups):
            raise ConfigurationError("XLA fuses the optimizer's step by itself. Leave fused=True out.")
        super().start_training(optimization, micro_batches_per_update)
        self._steps_on_device = all(
            adam.use_device_step(optimizer, self.patches) for optimizer in optimization.optimizers
        )
        if not self._shard:
            return
        torch_xla.sync(wait=True)
        for optimizer in optimization.optimizers:
            self._shard_state(optimizer)
            self._handles.append(optimizer.register_load_state_dict_post_hook(self._shard_state))
            self._handles.append(optimizer.register_step_post_hook(self._shard_state))

    def track_gradients(self, parameters: list[Tensor]) -> Gradients:
        return _LazyGradients(parameters, automatic=not self.is_manual)

    def _after_forward(self) -> None:
        torch_xla.sync()

    def _after_step(self, result: StepResult) -> StepResult:
        super()._after_step(result)
        torch_xla.sync()
        return result

    def evaluate(self, update: GlobalBatch, steps: Steps) -> None:
        super().evaluate(update, steps)
        torch_xla.sync()

    def rejoin(self) -> None:
        torch_xla.sync(reset_scope=False)

    def transform(self) -> None:
        correct_running_variances(self.module, self.patches)
        if "xla" not in vars(torch):
            self.patches.set(torch, "xla", DEVICE_MODULE)
        if self.settings.activation_checkpointing:
            for block in repeated_blocks(self.module).values():
                self.patches.wrap(block, "forward", self._behind_a_barrier)
        super().transform()

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        super().close()

    def _can_judge_on_device(self, optimizers: list[Optimizer]) -> bool:
        return self._steps_on_device and not self.judges_before_stepping and all(map(adam.suits, optimizers))

    def _behind_a_barrier(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Without a barrier, the compiler would merge a block's recomputation with its forward, saving nothing."""
        if self._norms is not None and self._norms.repeating:
            with torch.no_grad():
                inputs = [
                    leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.device.type == "xla"
                ]
                xla_model.optimization_barrier_(inputs)
        return forward(*args, **kwargs)

    def shard_weights(self) -> None:
        # A tensor can be sharded only once the graph that makes it has finished.
        torch_xla.sync(wait=True)
        if self._shard:
            for parameter in self.module.parameters():
                self._shard_widest(parameter)

    def _shard_state(self, optimizer: Optimizer, *_: Any) -> None:
        """Shard state like its parameter. After a resume the compiler's own layout would round differently."""
        for parameter in parameters_of(optimizer):
            for value in leaves(optimizer.state.get(parameter)):
                if not isinstance(value, Tensor) or value.shape != parameter.shape or value.device != parameter.device:
                    continue
                if not is_sharded(value):
                    self._shard_widest(value)

    def _shard_widest(self, tensor: Tensor) -> None:
        if tensor.ndim:
            spmd.mark_sharding(tensor, self._mesh, _along(tensor.shape.index(max(tensor.shape)), tensor))

    def _upload(self, leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and self._splits(leaf)):
            return moved(leaf, self.device)
        return xla_model.send_cpu_data_to_device([leaf], self.device, spmd.ShardingSpec(self._mesh, _along(0, leaf)))[0]

    def _keep_split_by_sample(self, block: nn.Module, inputs: Any, output: Any) -> None:
        """Left to itself, the compiler may split activations as the weights are, and gather full batches."""
        hidden = next(leaves(output), None)
        if isinstance(hidden, Tensor) and self._splits(hidden):
            spmd.mark_sharding(hidden, self._mesh, _along(0, hidden))

    def _splits(self, tensor: Tensor) -> bool:
        return self._mesh is not None and tensor.ndim > 0 and len(tensor) >= self._mesh.size()


def _along(dim: int, tensor: Tensor) -> tuple[str | None, ...]:
    return tuple(_AXIS if axis == dim else None for axis in range(tensor.ndim))
