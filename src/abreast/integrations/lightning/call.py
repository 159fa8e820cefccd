"""What the loops of one Trainer call share."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from abreast._compat.lightning import PackageInternals, Trainer, TrainerInternals
from abreast._compat.modules import unwrap_compiled
from abreast.engine.spec import ModelSpec
from abreast.errors import ConfigurationError
from abreast.integrations.lightning.hooks import Hooks
from abreast.integrations.lightning.metrics import Metrics, Report
from abreast.integrations.lists import GrowingLists
from abreast.integrations.ranks import Purpose, Ranks
from abreast.integrations.run import Run
from abreast.parallel.layout import is_sharded
from abreast.utils.randomness import RandomState


def is_pruning(error: BaseException) -> bool:
    """Optuna ends a trial with an exception, after which the script goes on. So all ranks must raise it."""
    return any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__)


class Call:
    """It is made once the ranks are connected, and before Lightning has called any hook."""

    def __init__(self, pl: Any, trainer: Trainer, run: Run, ranks: Ranks) -> None:
        self.pl, self.trainer, self.module = pl, trainer, trainer.lightning_module
        self.package, self.internals = PackageInternals(pl), TrainerInternals(trainer)
        self.run, self.session, self.ranks = run, run.session, ranks
        self.hooks, self.metrics = Hooks(pl, trainer), Metrics(pl, trainer, run.session)
        self._share_random_state()

    def build_model(self) -> None:
        """Run `configure_model` as part of the strategy's work, so that no rank holds all of a model to be sharded."""
        if self._building_hooks():
            self.use_model(builds=True)

    def use_model(self, *, builds: bool = False) -> None:
        """Hand the module to the strategy, unless that has been done."""
        module = self.module
        if self.session.has_model:
            return
        spec = ModelSpec(
            build=self._configure_model if builds else None,
            manual_optimization=not module.automatic_optimization,
            gathers_across_ranks=getattr(module, "gathers_across_ranks", None),
            compiler=unwrap_compiled(module)[1],
        )
        if not builds:
            self.trainer.precision_plugin.convert_module(module)
        self.session.use_model(module, spec)

    def refuse_callbacks_for_whole_weights(self) -> None:
        kinds = self.pl.callbacks
        for callback in self.trainer.callbacks if is_sharded(self.module) else ():
            if isinstance(callback, kinds.StochasticWeightAveraging | kinds.WeightAveraging | kinds.ModelPruning):
                raise ConfigurationError(
                    f"{type(callback).__name__} needs whole weights on every rank, and this strategy shards them. Use "
                    "'ddp', or 'ddp_sharded', which shards only the optimizer's state."
                )

    def refuse_iterator_step(self, name: str) -> None:
        has_parameter = self.pl.utilities.signature_utils.is_param_in_hook_signature
        if has_parameter(getattr(self.module, name), "dataloader_iter", explicit=True):
            raise ConfigurationError(
                f"{type(self.module).__name__}.{name} takes dataloader_iter, but Abreast must know which batches a "
                "step reads, to share them out and to resume. Let it take (batch, batch_idx)."
            )

    def growing_lists(self, stage: str) -> GrowingLists:
        """Those of the module and of the script's own callbacks."""
        own = self.pl.__name__

        def owners() -> list[object]:
            return [self.module, *(c for c in self.trainer.callbacks if not type(c).__module__.startswith(own))]

        return GrowingLists(owners, f"on_{stage}_epoch_end", self.session.comm)

    @contextmanager
    def with_whole(self, lists: GrowingLists) -> Iterator[list[object]]:
        """For the hooks at the end of an epoch. Gives the owners of the lists that were joined."""
        joined = lists.join()
        outer = self.metrics.has_whole_lists, self.metrics.has_counters
        self.metrics.has_whole_lists, self.metrics.has_counters = bool(joined), lists.has_counters
        try:
            yield joined
        finally:
            self.metrics.has_whole_lists, self.metrics.has_counters = outer

    @contextmanager
    def together(self, purpose: str) -> Iterator[None]:
        """For hooks that all ranks run. Afterwards they have the same metrics and the same `should_stop`."""
        pruning = None
        with self.run.on_all_ranks(purpose, self.trainer.current_epoch):
            try:
                yield
            except Exception as error:
                if not is_pruning(pruning := error):
                    raise
        for each in filter(None, self.exchange(pruning)[1]):
            raise each

    def exchange(self, extra: Any = None) -> tuple[list[Report], list[Any]]:
        """Each rank's logged values and its `extra`. Those that batches have logged are still to be replayed."""
        if self.run.is_alone:
            return [], [extra]
        everyones = self.ranks.meet(Purpose.FINISH, (self.metrics.take_report(), bool(self.trainer.should_stop), extra))
        reports, stops, extras = map(list, zip(*everyones.values(), strict=True))
        self.trainer.should_stop = any(stops)
        if any(report.of_hooks for report in reports):
            self.metrics.reconcile(reports)
        return reports, extras

    def _configure_model(self) -> None:
        for name in self._building_hooks():
            self.hooks.of_module(name)

    def _building_hooks(self) -> list[str]:
        is_overridden = self.pl.utilities.model_helpers.is_overridden
        return [name for name in ("configure_sharded_model", "configure_model") if is_overridden(name, self.module)]

    def _share_random_state(self) -> None:
        """`setup` then draws what it would under Lightning, on every rank. The run's seed follows from that state."""
        session, device = self.session, self.session.comm.device
        if session.config.settings.seed is not None:
            session.reseed("setup")
            return
        session.comm.broadcast_object(RandomState(device)).restore(device)
        digest = hashlib.blake2b(torch.get_rng_state().numpy().tobytes(), digest_size=4).digest()
        session.use_seed(int.from_bytes(digest, "little"))
