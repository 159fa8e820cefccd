"""Engines that run the user's module with torch's autograd and optimizers."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from abreast.core.communicator import Communicator
from abreast.core.engine import Engine, Steps, TrainingSteps
from abreast.core.errors import ConfigurationError, listed
from abreast.core.module import Module
from abreast.core.nested import moved
from abreast.core.optimizers import Optimization, parameters_of
from abreast.core.progress import MicroBatch, Outcome, Status, Update
from abreast.core.settings import Settings
from abreast.strategies import replicas
from abreast.strategies.batchnorm import SyncedBatchNorm
from abreast.strategies.buckets import Bucketing
from abreast.strategies.gradients import Gradients
from abreast.strategies.lockstep import Lockstep
from abreast.strategies.manual import ManualUpdates
from abreast.strategies.passes import BufferSnapshot, buffers_kept, running_statistics
from abreast.strategies.precision import Precision
from abreast.strategies.reducer import BucketedGradients
from abreast.strategies.updates import AutomaticUpdates, Updates

_NOTHING = nullcontext()


class TorchEngine(Engine):
    """A subclass says where the weights live and how their gradients are summed."""

    def __init__(
        self, module: Module, comm: Communicator, settings: Settings, *, sync_batchnorm: bool, strict: bool
    ) -> None:
        self.module = self.wrapped = module
        self.comm = comm
        self.settings = settings
        self.strict = strict
        self.device = comm.device
        self.precision = Precision(settings.precision, comm.device)
        self.lockstep = Lockstep(comm)
        self.gradients = Gradients([])
        self._sync_batchnorm = sync_batchnorm
        self._norms: SyncedBatchNorm | None = None
        self._updates: Updates | None = None
        self._optimized_count = 0
        self._statistics = BufferSnapshot([])

    @abstractmethod
    def track_gradients(self, parameters: list[Tensor]) -> Gradients: ...

    @property
    def may_overlap(self) -> bool:
        """Synchronised BatchNorm has collectives in backward, whose order buckets would upset."""
        return not (self._norms and self._norms.layers)

    def prepare_batch(self, batch: Any) -> Any:
        return moved(batch, self.device, self.precision.dtype)

    def forward_context(self) -> AbstractContextManager[Any]:
        return self.precision.forward_context()

    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        if self.module.automatic_optimization:
            self._updates = AutomaticUpdates(self, optimization.optimizers)
        else:
            self._updates = ManualUpdates(self, optimization.optimizers, micro_batches_per_update)
        self._norms = SyncedBatchNorm(self.module, self.comm, self.lockstep, everywhere=self._sync_batchnorm)
        self._statistics = BufferSnapshot(running_statistics(self.module))

    def train(self, update: Update, steps: TrainingSteps) -> Outcome:
        assert self._updates is not None
        optimizers = self._updates.optimizers
        # A callback may add a parameter group at any time.
        count = sum(len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups)
        if count != self._optimized_count:
            self.gradients.close()
            self.gradients, self._optimized_count = self.track_gradients(parameters_of(*optimizers)), count
        self._statistics.retake()
        outcome = self._updates.run(update, steps)
        if outcome.status is Status.NON_FINITE:
            self._statistics.restore()
        return outcome

    def training_pass(self, micro: MicroBatch) -> AbstractContextManager[Any]:
        """The context of one micro-batch's forward and backward passes."""
        return self._watched_pass(micro) if micro.muted or not self.may_overlap else _NOTHING

    def manual_backward(self, loss: Tensor, **options: Any) -> None:
        if self._updates is None:
            raise ConfigurationError("manual_backward can only be called during fit.")
        self._updates.manual_backward(loss, **options)

    def evaluate(self, update: Update, steps: Steps) -> None:
        for micro in update.micro_batches:
            steps.run(micro)

    def close(self) -> None:
        self.gradients.close()
        for part in self._updates, self._norms:
            if part is not None:
                part.close()
        self._updates = self._norms = None
        self.gradients = Gradients([])
        self.lockstep.servers.clear()

    @contextmanager
    def _watched_pass(self, micro: MicroBatch) -> Iterator[None]:
        norms = self._norms
        assert norms is not None
        norms.active, norms.muted = True, micro.muted
        try:
            with buffers_kept(self.module, exempt=norms.layers) if micro.muted else _NOTHING:
                yield
        finally:
            norms.active = False


class ReplicatedEngine(TorchEngine):
    """A whole copy of the model on each rank, of which there may be just one."""

    def __init__(
        self,
        module: Module,
        comm: Communicator,
        settings: Settings,
        *,
        sync_batchnorm: bool,
        strict: bool,
        bucketing: Bucketing = Bucketing(),  # noqa: B008 (frozen)
    ) -> None:
        super().__init__(module, comm, settings, sync_batchnorm=sync_batchnorm, strict=strict)
        self._bucketing = bucketing
        self._alone = comm.topology.world_size == 1
        empty = [name for name, parameter in module.named_parameters() if parameter.is_meta]
        if empty:
            raise ConfigurationError(
                f"These parameters are on the meta device, so they have no values: {listed(empty)}. "
                "Build them in configure_model, without torch.device('meta')."
            )
        module.to(self.device, self.precision.dtype)
        if not self._alone:
            self._share(dict(module.named_parameters()))
            replicas.share_buffers(module, comm)

    def track_gradients(self, parameters: list[Tensor]) -> Gradients:
        if self._alone:
            return Gradients(parameters)
        known = set(self.module.parameters())
        self._share({f"the optimizer's parameter {i}": p for i, p in enumerate(parameters) if p not in known})
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.module.named_parameters()}
        order = {f"parameter {i} of the optimizers ({names.get(p)})": p for i, p in enumerate(parameters)}
        replicas.require_same_layout(order, self.comm)
        embeddings = (layer for layer in self.module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
        sparse = {layer.weight for layer in embeddings if layer.sparse}
        # In the model's order, which foretells backward's better than that of the parameter groups.
        places = {parameter: place for place, parameter in enumerate(names)}
        ordered = sorted(parameters, key=lambda parameter: places.get(parameter, len(places)))
        return BucketedGradients(ordered, self.comm, self._bucketing, sparse)

    def settle(self) -> None:
        if not self._alone:
            weights = {name: p for name, p in self.module.named_parameters() if p.is_floating_point()}
            replicas.repair_drift(weights, self.comm)
            replicas.share_buffers(self.module, self.comm)

    def full_state_dict(self) -> dict[str, Any]:
        if self.comm.topology.rank:
            return {}
        copies: dict[int, Tensor] = {}
        state = self.module.state_dict(keep_vars=True)
        for key, value in state.items():
            if isinstance(value, Tensor):
                # One copy of a tied weight, under each of its names.
                if id(value) not in copies:
                    copies[id(value)] = value.detach().to("cpu", copy=True)
                state[key] = copies[id(value)]
        return state

    def _share(self, parameters: dict[str, Tensor]) -> None:
        replicas.require_same_layout(parameters, self.comm)
        replicas.copy_from_rank_zero(list(parameters.values()), self.comm)
