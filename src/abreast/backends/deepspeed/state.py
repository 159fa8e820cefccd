"""ZeRO's float32 weights and the optimizer's state, by parameter name."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from abreast._compat.deepspeed import is_deepspeed_attribute
from abreast.checkpoint.shards import LocalShards
from abreast.engine.state import TorchState
from abreast.engine.torch_engine import TorchEngine
from abreast.parallel import zero3
from abreast.parallel.zero3 import Piece, is_partitioned, shape_of

# Under half precision, each module's float32 weights outlast the call that trained them. The flag says whether they are
# partitioned as at stage 3.
_lasting: weakref.WeakKeyDictionary[nn.Module, tuple[bool, dict[Tensor, Piece]]] = weakref.WeakKeyDictionary()


class ZeroState(TorchState):
    def __init__(self, engine: TorchEngine, *, partitions_weights: bool) -> None:
        super().__init__(engine)
        self._partitions_weights = partitions_weights
        alike, masters = _lasting.get(engine.module, (partitions_weights, {}))
        current = set(engine.module.parameters())
        # This rank's piece of each trained parameter. ZeRO's step copies them into the model.
        self.masters = {p: piece for p, piece in masters.items() if p in current and alike == partitions_weights}
        # What the optimizers step in place of each parameter, and the other way round.
        self.pieces: dict[Tensor, Tensor] = {}
        self._parameters: dict[Tensor, Tensor] = {}

    def adopt(self, masters: dict[Tensor, Piece]) -> None:
        for parameter, piece in masters.items():
            earlier = self.masters.get(parameter)
            if earlier is not None and (earlier.start, len(earlier.values)) == (piece.start, len(piece.values)):
                piece.values.copy_(earlier.values)
        self.masters = masters
        self.absorb_edits()
        if any(parameter.dtype != torch.float32 for parameter in masters):
            _lasting[self.engine.module] = self._partitions_weights, masters
        self.pieces = {parameter: nn.Parameter(piece.values) for parameter, piece in masters.items()}
        for parameter, stepped in self.pieces.items():
            # Flags that an optimizer may read.
            vars(stepped).update({k: v for k, v in vars(parameter).items() if not is_deepspeed_attribute(k, v)})
        self._parameters = {piece: parameter for parameter, piece in self.pieces.items()}

    def rebind_pieces(self) -> None:
        """An optimizer that assigns to `.data` parts a piece from ZeRO's buffer."""
        for parameter, piece in self.pieces.items():
            values = self.masters[parameter].values
            if piece.data_ptr() != values.data_ptr():
                piece.data = values.copy_(piece.data)

    def absorb_edits(self) -> None:
        """Take over what anyone has written to the model's weights, which ZeRO's next step would undo."""
        for parameter, master in self.masters.items():
            current = _in_model(parameter, master).to(master.values.device)
            master.values.copy_(torch.where(master.values.to(current.dtype) == current, master.values, current))

    def full_tensor(self, tensor: Tensor) -> Tensor:
        if tensor in self.masters:
            return zero3.joined(self.masters[tensor], shape_of(tensor), self.engine.comm)
        return zero3.full_value(tensor, self.engine.comm)

    def weights(self) -> dict[str, Any]:
        self.absorb_edits()
        return super().weights()

    def weight_shards(self, name: str, tensor: Any) -> LocalShards:
        if tensor in self.masters:
            return LocalShards.flat(shape_of(tensor), *self.masters[tensor])
        if is_partitioned(tensor):
            return LocalShards.flat(shape_of(tensor), *zero3.piece_within(tensor, tensor.ds_tensor))
        return super().weight_shards(name, tensor)

    @torch.no_grad()
    def weights_loaded(self) -> None:
        for parameter, master in self.masters.items():
            if is_partitioned(parameter):
                _in_model(parameter, master).copy_(master.values)
            else:
                parameter.data.copy_(self.full_tensor(parameter))
        for parameter in filter(is_partitioned, self.engine.module.parameters()):
            # A small parameter stays gathered between steps, with its old values.
            parameter.partition()  # type: ignore[attr-defined]

    def held(self, tensor: Tensor, parameter: Tensor | None = None) -> LocalShards:
        if parameter is None or parameter not in self._parameters:
            return super().held(tensor)
        original = self._parameters[parameter]
        return LocalShards.flat(shape_of(original), self.masters[original].start, tensor)

    def claim(self, parameters: list[Tensor]) -> list[Tensor]:
        # An empty piece is never stepped, so its step count would go stale.
        return [piece for piece in parameters if piece.numel()]

    def names(self) -> dict[Tensor, str]:
        return {self.pieces.get(parameter, parameter): name for parameter, name in super().names().items()}


def _in_model(parameter: Any, master: Piece) -> Tensor:
    if is_partitioned(parameter):
        return zero3.piece_within(parameter, parameter.ds_tensor).values
    values: Tensor = parameter.detach().reshape(-1)[master.start : master.start + len(master.values)]
    return values
