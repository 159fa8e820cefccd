"""The engine on DeepSpeed's."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast._compat.modules import parameter_table, set_parameter_table
from abreast.backends.deepspeed.config import for_deepspeed, half_type, offloads_to_host, stated
from abreast.backends.deepspeed.gather_on_access import GradientsRefused, gathered_when_touched
from abreast.backends.deepspeed.gathering import ServedGathers
from abreast.backends.deepspeed.gradient_feeder import GradientFeeder
from abreast.backends.deepspeed.state import ZeroState
from abreast.backends.deepspeed.updates import AlreadyStepped, PieceGradients, ZeroUpdates, give_pieces
from abreast.backends.deepspeed.weight_writes import WeightWrites
from abreast.config import Settings
from abreast.data.batch import GlobalBatch
from abreast.distributed.communicator import Communicator
from abreast.engine.precision import LossScale
from abreast.engine.reduce.base import Gradients
from abreast.engine.torch_engine import TorchEngine
from abreast.errors import ConfigurationError, TrainingError, listed
from abreast.parallel import replicas, zero3
from abreast.parallel.blocks import sparse_weights
from abreast.parallel.clipping import refuse_clip_grad_norm
from abreast.parallel.full_state import copied_state_dict, unshard_model
from abreast.parallel.optimizers.full import FullParameters, refusal
from abreast.parallel.optimizers.references import reachable
from abreast.parallel.optimizers.traits import Traits, traits_of
from abreast.parallel.placement import move, move_all_but, refuse_to_replicate
from abreast.parallel.zero3 import is_partitioned, shape_of
from abreast.utils.optimizers import Optimization, parameters_of

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, None: torch.float32}


class _Root(nn.Module):
    """What DeepSpeed wraps. A step runs as its forward, so that weights are gathered however the step gets them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, step: Callable[[], Tensor | None]) -> Tensor | None:
        return step()


class DeepSpeedEngine(TorchEngine):
    wrapped: Any
    feeder: GradientFeeder
    state: ZeroState

    def __init__(
        self, module: nn.Module, comm: Communicator, settings: Settings, config: Mapping[str, Any], **options: Any
    ) -> None:
        super().__init__(module, comm, settings, **options)
        refuse_to_replicate(module, max(2, comm.topology.world_size))
        if sparse := sparse_weights(module):
            raise ConfigurationError(
                f"Sparse gradients cannot be sharded by ZeRO, and these layers have them: {listed(sparse)}. "
                "Set sparse=False, or use strategy='ddp_sharded'."
            )
        if wide := [name for name, p in module.named_parameters() if p.is_complex() or p.dtype == torch.float64]:
            raise ConfigurationError(
                f"ZeRO keeps all weights in one real type of at most 32 bits, which would change {listed(wide)}. "
                "Use strategy='fsdp' or 'ddp_sharded'."
            )
        self._config = config
        self._partitions_weights = self.always_negotiates = config["zero_optimization"]["stage"] == 3
        self._trainable: set[Tensor] = set()
        # Whether hooks have run since the last step, and so may have written to the weights.
        self._maybe_edited = False
        self._writes: WeightWrites | None = None
        self._undo = ExitStack()
        half = half_type(config, settings.precision)
        self._dtype = _HALF_TYPES[half]
        if half is not None:
            self.precision.dtype = self._dtype
        if half == "fp16":
            if not deepspeed.get_accelerator().is_fp16_supported():
                raise ConfigurationError(
                    'DeepSpeed has no fp16 on this device. Write "auto" for fp16.enabled, which uses autocast.'
                )
            self.precision.loss_scale = _loss_scale(config["fp16"])
        self._prepare_weights()
        self.state = ZeroState(self, partitions_weights=self._partitions_weights)
        self.transform()

    @property
    def may_overlap(self) -> bool:
        return False

    def start_evaluating(self) -> None:
        if self._partitions_weights:
            self._initialize(None, 1)

    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        refuse_clip_grad_norm(
            self.patches,
            lambda: [*self.module.parameters(), *self.state.pieces.values()],
            "ZeRO keeps the gradients in pieces, and not on the parameters",
        )
        traits = {optimizer: self._traits_of(optimizer) for optimizer in optimization.optimizers}
        super().start_training(optimization, micro_batches_per_update)
        self._updates = ZeroUpdates(self, optimization.optimizers)
        optimized = set(parameters_of(*optimization.optimizers))
        if not optimized <= set(self.module.parameters()):
            raise ConfigurationError("Under DeepSpeed, the optimizers may hold only parameters of the Module.")
        trained: list[Tensor] = [p for p in self.module.parameters() if p in optimized and p.requires_grad]
        if not trained:
            raise ConfigurationError("All of the optimizers' parameters are frozen, so DeepSpeed has nothing to train.")
        self._initialize(AlreadyStepped(trained), math.ceil(micro_batches_per_update / self.comm.topology.world_size))
        self.feeder = GradientFeeder(self.wrapped, trained, self.negotiator, self.gathers, self.patches)
        self._undo.callback(self.feeder.close)
        self.state.adopt({parameter: self.feeder.master_of(parameter) for parameter in trained})
        for optimizer, found in traits.items():
            give_pieces(optimizer, self.state.pieces, elementwise=found.elementwise)
            if not found.elementwise:
                self.state.full_parameters[optimizer] = FullParameters(optimizer, found, self.comm, self.state.held)
        self._trainable = set(self.state.pieces.values())
        self._writes = WeightWrites(self.module, self.state, self.comm)
        self._undo.callback(self._writes.close)

    def _traits_of(self, optimizer: Optimizer) -> Traits:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigurationError("LBFGS needs all weights as one vector, so it cannot be sharded. Use 'ddp'.")
        traits = traits_of(optimizer, self.comm)
        if traits.writers:
            # Such methods would write to ZeRO's float32 weights, which reach the model only in a step.
            raise refusal(optimizer, f"sets weights outside step(), in {traits.writers[0]}()", "'fsdp'")
        parameters = set(parameters_of(optimizer))
        made = (node for node in reachable(optimizer) if isinstance(node, Tensor) and node not in parameters)
        if self._partitions_weights and not traits.elementwise and any(tensor.ndim for tensor in made):
            reason = "makes its state when it is built, from weights that stage 3 has partitioned"
            raise refusal(optimizer, reason, "'deepspeed_stage_2' or 'fsdp'")
        return traits

    def track_gradients(self, parameters: list[Tensor]) -> Gradients:
        assert self._writes is not None
        return PieceGradients(self.state.pieces, self.feeder, self.negotiator, self._writes)

    def call_step(self, step: Callable[[Any, int], Any], batch: Any, index: int) -> Any:
        call = partial(super().call_step, step, batch, index)
        if self.wrapped is self.module:
            return call()
        output = None

        def loss_alone() -> Tensor | None:
            """DeepSpeed hooks what a forward returns, and cannot walk every kind of output."""
            nonlocal output
            output = call()
            loss = output.get("loss") if isinstance(output, Mapping) else output
            return loss if isinstance(loss, Tensor) and loss.requires_grad else None

        loss = self.wrapped(loss_alone)
        return output if loss is None else {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def optimizer_construction(self) -> AbstractContextManager[Any]:
        return zero3.shapes_shown(self.module)

    def _before_passes(self, update: GlobalBatch) -> None:
        assert self._updates is not None
        if any(p.requires_grad and p not in self._trainable for p in parameters_of(*self._updates.optimizers)):
            raise TrainingError(
                "ZeRO has divided the parameters for the whole fit, so none can be unfrozen or added to an optimizer "
                "during it. Call fit again for the next stage of training, or use strategy='fsdp'."
            )
        if self._maybe_edited:
            self.state.absorb_edits()
            self._maybe_edited = False
        super()._before_passes(update)

    @contextmanager
    def hook_context(self) -> Iterator[None]:
        gathering = gathered_when_touched() if self._partitions_weights else nullcontext()
        has_gradients = isinstance(self._updates, ZeroUpdates) and self._updates.has_gradients
        refusing = GradientsRefused(self.state.pieces) if has_gradients else nullcontext()
        with nullcontext() if self._writes is None else self._writes.on_all_ranks(), refusing, gathering:
            yield

    def rejoin(self) -> None:
        self._maybe_edited = True
        super().rejoin()

    def settle(self) -> None:
        if self._writes is not None:
            self._writes.flush()
        replicas.share_buffers(self.module.named_buffers(), self.comm)

    def full_state_dict(self) -> dict[str, Any]:
        self.state.absorb_edits()
        return copied_state_dict(self.module, self.comm, self._in_float32)

    def close(self) -> None:
        self.negotiator.servers.clear()
        super().close()
        self._undo.close()
        if self.comm.topology.world_size == 1:
            zero3.unpartition(self.module, self.comm)

    def _prepare_weights(self) -> None:
        module, comm = self.module, self.comm
        unshard_model(module, comm, keep_partitions=self._partitions_weights)
        for parameter in module.parameters():
            if is_partitioned(parameter):
                _adjust_partition(parameter, self._dtype, self._weights_device())
        full = {name: p for name, p in module.named_parameters() if not is_partitioned(p)}
        # A model that is about to be partitioned may not fit on the device in full.
        move(module, None if self._partitions_weights else self.device, self._dtype)
        move_all_but(module, self.device, lambda tensor: isinstance(tensor, nn.Parameter))
        replicas.require_same_layout(full, comm)
        if not self._partitions_weights:
            replicas.copy_from_rank(list(full.values()), comm)
        replicas.share_buffers(module.named_buffers(), comm)

    def _weights_device(self) -> torch.device:
        return torch.device("cpu") if offloads_to_host(self._config, "offload_param") else self.device

    def _initialize(self, optimizer: AlreadyStepped | None, rounds: int) -> None:
        config = for_deepspeed(self._config, self.settings.precision, rounds, _hidden_size(self.module))
        if self.device.type == "cpu":
            config["zero_optimization"] = _without_pinning(config["zero_optimization"])
        # DeepSpeed's default buckets take gigabytes each, however small the model.
        size = sum(shape_of(parameter).numel() for parameter in self.module.parameters())
        zero = config["zero_optimization"]
        zero["reduce_bucket_size"] = int(min(zero.get("reduce_bucket_size", 5e8), size + 1024))
        self._undo.callback(self._restore_model, {layer: parameter_table(layer) for layer in self.module.modules()})
        self.wrapped, *_ = deepspeed.initialize(model=_Root(self.module), optimizer=optimizer, config=config)
        self._undo.callback(self._destroy, self.wrapped)
        if self._partitions_weights and self.comm.topology.world_size > 1:
            ServedGathers(self.module, self.comm, self.negotiator, self.patches)

    def _destroy(self, engine: Any) -> None:
        if self._partitions_weights:
            getattr(engine.optimizer, "parameter_offload", engine.optimizer).partition_all_parameters()
        engine.destroy()

    def _restore_model(self, tables: dict[nn.Module, Any]) -> None:
        for layer, table in tables.items():
            table.update(parameter_table(layer).items())
            set_parameter_table(layer, table)
            zero3.remove_marks(layer)
        for parameter in self.module.parameters():
            parameter.grad = None
            if is_partitioned(parameter):
                vars(parameter).update(is_external_param=False)
            else:
                zero3.remove_marks(parameter)
                # Out of ZeRO's flat buffer, which pickles and safetensors would take for shared memory.
                parameter.data = parameter.data.clone()

    def _in_float32(self, tensor: Tensor) -> Tensor:
        full = self.state.full_tensor(tensor)
        return full.float() if full.dtype == self._dtype else full


def _adjust_partition(parameter: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Give a partition that was made for other settings this call's type and place."""
    partition = parameter.ds_tensor
    partition.data = partition.data.to(device, dtype if partition.is_floating_point() else None)


def _loss_scale(section: Mapping[str, Any]) -> LossScale:
    if fixed := stated(section, "loss_scale"):
        return LossScale(start=fixed, floor=fixed, interval=None)
    return LossScale(
        start=2.0 ** (stated(section, "initial_scale_power") or 16),
        floor=stated(section, "min_loss_scale") or 1,
        interval=stated(section, "loss_scale_window") or 1000,
        patience=stated(section, "hysteresis") or 2,
    )


def _hidden_size(module: nn.Module) -> int | None:
    sizes = (getattr(getattr(layer, "config", None), "hidden_size", None) for layer in module.modules())
    return next((size for size in sizes if isinstance(size, int)), None)


def _without_pinning(zero: dict[str, Any]) -> dict[str, Any]:
    return {key: {**v, "pin_memory": False} if key.startswith("offload_") and v else v for key, v in zero.items()}
