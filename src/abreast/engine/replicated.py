"""The engine that keeps a full model on each rank, of which there may be just one."""

from typing import Any

from torch import Tensor, nn

from abreast.config import Settings
from abreast.distributed.communicator import Communicator
from abreast.engine.exact.gradients import OrderedGradients
from abreast.engine.reduce.base import Gradients
from abreast.engine.reduce.bucketed import BucketedGradients
from abreast.engine.reduce.buckets import Bucketing
from abreast.engine.torch_engine import TorchEngine
from abreast.parallel import replicas
from abreast.parallel.blocks import sparse_weights
from abreast.parallel.full_state import full_state_dict_of, unshard_model
from abreast.parallel.placement import first_device, how_spread, place, refuse_to_replicate


class ReplicatedEngine(TorchEngine):
    def __init__(
        self,
        module: nn.Module,
        comm: Communicator,
        settings: Settings,
        *,
        sync_batchnorm: bool,
        strict: bool,
        bucketing: Bucketing | None = None,
    ) -> None:
        super().__init__(module, comm, settings, sync_batchnorm=sync_batchnorm, strict=strict)
        self._bucketing = bucketing or Bucketing()
        self._alone = comm.topology.world_size == 1
        unshard_model(module, comm)
        refuse_to_replicate(module, comm.topology.world_size)
        self.is_model_parallel = how_spread(module) is not None
        if self.is_model_parallel:
            self.device = first_device(module, comm.device)
            self.precision.device_types |= {p.device.type for p in module.parameters() if not p.is_meta}
        place(module, self.device, self.precision.dtype)
        if not self._alone:
            self._share(dict(module.named_parameters()))
            replicas.share_buffers(module.named_buffers(), comm)
        self.transform()

    def track_gradients(self, parameters: list[Tensor]) -> Gradients:
        if self._alone:
            return OrderedGradients(parameters, self.comm) if self.is_exact else Gradients(parameters)
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.module.named_parameters()}
        self._share({f"the optimizer's parameter {i}": p for i, p in enumerate(parameters) if p not in names})
        order = {f"parameter {i} of the optimizers ({names.get(p)})": p for i, p in enumerate(parameters)}
        replicas.require_same_layout(order, self.comm)
        # In the model's order, which foretells backward's better than that of the parameter groups.
        places = {parameter: place for place, parameter in enumerate(names)}
        ordered = sorted(parameters, key=lambda parameter: places.get(parameter, len(places)))
        sparse = {*sparse_weights(self.module).values()}
        if self.is_exact:
            return OrderedGradients(ordered, self.comm, cap_mb=self._bucketing.cap_mb, sparse=sparse)
        return BucketedGradients(ordered, self.comm, self._bucketing, sparse)

    def settle(self) -> None:
        if not self._alone:
            weights = {name: p for name, p in self.module.named_parameters() if p.is_floating_point()}
            replicas.repair_drift(weights, self.comm)
            replicas.share_buffers(self.module.named_buffers(), self.comm)

    def full_state_dict(self) -> dict[str, Any]:
        return full_state_dict_of(self.module, self.comm)

    def _share(self, parameters: dict[str, Tensor]) -> None:
        replicas.require_same_layout(parameters, self.comm)
        replicas.copy_from_rank(list(parameters.values()), self.comm)
