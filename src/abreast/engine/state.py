"""A torch engine's state, by parameter name and whichever way it is sharded."""

import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from abreast._compat.dtensor import is_distributed, local, local_offsets
from abreast.checkpoint.shards import LocalShards, OptimizerState, Shard
from abreast.engine.base import EngineState
from abreast.parallel.optimizers.full import FullParameters
from abreast.parallel.placement import offloaded_value
from abreast.utils.tensors import has_inner_tensors, inner_tensors

if TYPE_CHECKING:
    from abreast.engine.torch_engine import TorchEngine


class TorchState(EngineState):
    def __init__(self, engine: "TorchEngine") -> None:
        # Weak, so that the engine, which holds this, is freed with no collection.
        self.engine: TorchEngine = weakref.proxy(engine)
        # Of the optimizers that must see more than this rank's shards.
        self.full_parameters: dict[Optimizer, FullParameters] = {}

    def state_of(self, optimizer: Optimizer) -> AbstractContextManager[OptimizerState]:
        full = self.full_parameters.get(optimizer)
        return super().state_of(optimizer) if full is None else full.shown()

    def weights(self) -> dict[str, Any]:
        module = self.engine.module
        state = module.state_dict(keep_vars=True)
        own = {id(t) for t in (*module.parameters(), *module.buffers()) if not is_lazy(t) and t.layout == torch.strided}
        found: dict[int, LocalShards] = {}
        for name, value in list(state.items()):
            if id(value) in own and has_inner_tensors(value):
                del state[name]
                state |= {name + suffix: LocalShards.full(part) for suffix, part in inner_tensors(value).items()}
            elif id(value) in own:
                if id(value) not in found:
                    found[id(value)] = self.weight_shards(name, value)
                    found[id(value)].replicated = isinstance(value, nn.Parameter)
                state[name] = found[id(value)]
        return dict(state)

    def weight_shards(self, name: str, tensor: Tensor) -> LocalShards:
        if tensor.is_meta and (value := offloaded_value(self.engine.module, name)) is not None:
            return LocalShards.full(value)
        # An expanded tensor, whose elements share memory, cannot be written to.
        return self.held(tensor.clone() if 0 in tensor.stride() and tensor.numel() > 1 else tensor)

    def held(self, tensor: Tensor, parameter: Tensor | None = None) -> LocalShards:
        if tensor.is_meta:
            return LocalShards(tuple(tensor.shape), tensor.dtype, [])
        if not is_distributed(tensor):
            return LocalShards.full(tensor)
        return LocalShards(tuple(tensor.shape), tensor.dtype, [Shard(local_offsets(tensor), local(tensor).detach())])

    def blank(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(parameter, dtype=dtype, requires_grad=False)

    def names(self) -> dict[Tensor, str]:
        return {parameter: name for name, parameter in self.engine.module.named_parameters()}

    def claim(self, parameters: list[Tensor]) -> list[Tensor]:
        return [parameter for parameter in parameters if not parameter.is_meta]

    def numbers(self) -> dict[str, Any]:
        scale = self.engine.precision.loss_scale
        scale.fetch()
        return {
            "loss_scale": scale.value,
            "good_steps": scale.good_steps,
            "overflows": scale.overflows,
            "weight_unit": self.engine.loss_normalizer,
        }

    def load_numbers(self, numbers: Mapping[str, Any]) -> None:
        scale = self.engine.precision.loss_scale
        scale.fetch()
        scale.value, scale.good_steps, scale.overflows = (numbers[n] for n in ("loss_scale", "good_steps", "overflows"))
        self.engine.loss_normalizer = numbers["weight_unit"]
