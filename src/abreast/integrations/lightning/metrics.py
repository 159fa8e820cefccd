"""`self.log` on several ranks.

Each rank records what its batches log. All ranks then pass all records to Lightning in the batches' order, so that
Lightning's own reduction gives each of them the figures of one process, bit for bit.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._compat.dtensor import is_distributed
from abreast._compat.lightning import ResultInternals, Trainer, TrainerInternals
from abreast.errors import warn
from abreast.session import SessionCore


def _unchanged(value: Any, **options: Any) -> Any:
    return value


# With these, Lightning reduces nothing over the ranks, and does not advise that it should.
_ALREADY_GLOBAL = {"sync_dist": True, "sync_dist_fn": _unchanged, "sync_dist_group": None, "rank_zero_only": False}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "mean": torch.mean,
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}
_SAVED_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")


class Record(NamedTuple):
    """One call of `self.log`. For a torchmetrics object, `value` is that of its latest batch."""

    hook: str
    name: str
    value: Tensor | None
    # Where the module holds the torchmetrics object.
    path: str | None
    options: dict[str, Any]


class Report(NamedTuple):
    """What one rank has logged since the last exchange."""

    of_batches: list[tuple[Any, Record]]
    of_hooks: list[Record]


class Metrics:
    def __init__(self, pl: Any, trainer: Trainer, session: SessionCore) -> None:
        self._pl, self._session, self._module = pl, session, trainer.lightning_module
        self._trainer = TrainerInternals(trainer)
        # Lightning's own, from under the patch that leads here.
        self._log = type(self._trainer.training_results).log.__wrapped__
        self._is_alone = session.comm.topology.world_size == 1
        # The batch that is running, in terms that order it among all ranks'. None in code that all ranks run.
        self.place: Any = None
        # Whether hooks have been given all ranks' outputs, so that equal values are one value and not several.
        self.has_whole_lists = False
        # Whether they can also read numbers that are each rank's own.
        self.has_counters = False
        self._report = Report([], [])
        # The entries that hooks have changed since the last exchange, as they were before.
        self._before_hooks: dict[str, dict[str, Any] | None] = {}
        # Each name's step value for each micro-batch of the current update.
        self._step_values: dict[str, dict[Any, Tensor]] = {}
        # For each name, its entry and its options at the last call.
        self._last_calls: dict[str, tuple[Any, Any]] = {}
        self._restored: set[str] = set()
        self._warned: set[str] = set()

    def log(self, results: Any, hook: str, name: str, value: Any, **options: Any) -> None:
        """In place of the result collection's `log`."""
        if is_distributed(value):
            value = value.full_tensor()
        if self._is_alone:
            self._pass_on(results, hook, name, value, options)
            self._note_step_value(results, hook, name)
        elif not (self._session.has_model and self._session.metric_logger.is_suspended):
            self._record(results, hook, name, value, options)

    def take_report(self) -> Report:
        report, self._report = self._report, Report([], [])
        return report if self._session.comm.topology.reports else Report([], report.of_hooks)

    def batches_in_order(self, reports: Iterable[Report]) -> dict[Any, list[Record]]:
        by_place: dict[Any, list[Record]] = {}
        for place, record in (each for report in reports for each in report.of_batches):
            by_place.setdefault(place, []).append(record)
        return dict(sorted(by_place.items()))

    def replay(self, place: Any, records: Iterable[Record]) -> None:
        results, self.place = self._trainer.results, place
        for record in records:
            self._apply(results, record)
            self._note_step_value(results, record.hook, record.name)
        self.place = None

    def average_step_values(self) -> None:
        """An update's value is that of all its micro-batches. Lightning would report the last one's."""
        results = self._trainer.training_results
        for key, values in self._step_values.items():
            if len(values) > 1:
                reduce = _REDUCTIONS[_reduction_of(results[key].meta.reduce_fx)]
                ResultInternals(results[key]).step_value = reduce(torch.stack(list(values.values())))
        self._step_values = {}

    def reconcile(self, reports: Sequence[Report]) -> None:
        """Give every rank the same values of what was logged in code that all of them ran."""
        results, before, self._before_hooks = self._trainer.results, self._before_hooks, {}
        by_key: dict[str, dict[int, list[Record]]] = {}
        for rank, report in enumerate(reports):
            for record in report.of_hooks:
                by_key.setdefault(f"{record.hook}.{record.name}", {}).setdefault(rank, []).append(record)
        for key, by_rank in by_key.items():
            # Out and in again, so that all ranks also have the entries in one order.
            entry = results.pop(key, None)
            if (earlier := before.get(key, entry and vars(entry))) is not None:
                vars(entry).update(earlier)
                results[key] = entry
            for place in range(max(map(len, by_rank.values()))):
                self._apply(results, self._agreed([each[place] for each in by_rank.values() if place < len(each)]))

    def compute_on_all_ranks(self) -> None:
        """Before hooks that may read the metrics on one rank: a torchmetrics object needs all ranks to compute."""
        if not self._is_alone:
            self._trainer.results.metrics(False)

    def state_dict(self) -> dict[str, Any]:
        """The epoch's sums so far, and the latest value of every name."""
        entries = []
        for entry in (each for each in self._trainer.training_results.values() if not each.has_reset):
            meta = entry.meta
            options = {name: getattr(meta, name) for name in _SAVED_OPTIONS}
            sums = {name: getattr(entry, name) for name in entry.metric_state}
            step_value = ResultInternals(entry).step_value
            entries.append(
                (meta.fx, meta.name, options | {"reduce_fx": _reduction_of(meta.reduce_fx)}, sums, step_value)
            )
        latest = {name: value for name, value in self._trainer.callback_metrics.items() if type(value) is Tensor}
        return {"entries": entries, "latest": latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        results, device = self._trainer.training_results, self._session.comm.device
        layers = dict(self._module.named_modules())
        for hook, name, options, sums, step_value in state["entries"]:
            value = torch.zeros((), device=device) if sums else layers.get(options["metric_attribute"])
            if value is not None:
                self._pass_on(results, hook, name, value, options)
                self._restored.add(f"{hook}.{name}")
                vars(entry := results[f"{hook}.{name}"]).update({key: each.to(device) for key, each in sums.items()})
                ResultInternals(entry).step_value = step_value

    def _record(self, results: Any, hook: str, name: str, value: Any, options: dict[str, Any]) -> None:
        if isinstance(value, Tensor):
            path, value = None, value.detach()
            if options["batch_size"] is None and options["on_epoch"] and results.batch is not None:
                options["batch_size"] = self._pl.utilities.data.extract_batch_size(results.batch)
        else:
            path, value = self._session.metric_logger.objects.path_of(name, value), ResultInternals(value).step_value
            value = value.detach().clone() if isinstance(value, Tensor) else None
        kept = {key: each for key, each in options.items() if key not in ("sync_dist_fn", "sync_dist_group")}
        record = Record(hook, name, value, path, kept)
        if self.place is None:
            entry = results.get(key := f"{hook}.{name}")
            self._before_hooks.setdefault(key, None if entry is None else dict(vars(entry)))
            self._report.of_hooks.append(record)
            self._apply(results, record)
            return
        self._report.of_batches.append((self.place, record))
        if results.training and options["on_step"] and value is not None:
            # Until the exchange, batch hooks see this rank's own latest value.
            self._trainer.callback_metrics[name] = value

    def _apply(self, results: Any, record: Record) -> None:
        value: Any = record.value
        if record.path is not None:
            value = self._module.get_submodule(record.path)
            ResultInternals(value).step_value = record.value
        self._pass_on(results, record.hook, record.name, value, record.options)

    def _pass_on(self, results: Any, hook: str, name: str, value: Any, options: dict[str, Any]) -> None:
        if self._add_again(results, hook, name, value, options):
            return
        try:
            self._log(results, hook, name, value, **options | _ALREADY_GLOBAL)
        except self._pl.utilities.exceptions.MisconfigurationException:
            if (key := f"{hook}.{name}") not in self._restored:
                raise
            # The script now logs it with other options than the saved run did.
            self._restored.remove(key)
            del results[key]
            self._log(results, hook, name, value, **options | _ALREADY_GLOBAL)

    def _add_again(self, results: Any, hook: str, name: str, value: Any, options: dict[str, Any]) -> bool:
        """Skip Lightning's checks for a call like the last one. They cost more than the sum, for each rank's value."""
        is_numbered = options.get("add_dataloader_idx") and results.dataloader_idx is not None
        key = f"{hook}.{name}.{results.dataloader_idx}" if is_numbered else f"{hook}.{name}"
        entry, size = results.get(key), options.get("batch_size")
        call = entry, [options.get(each) for each in (*_SAVED_OPTIONS, "reduce_fx", "enable_graph")]
        last, self._last_calls[key] = self._last_calls.get(key, (None, None)), call
        if entry is None or last[0] is not entry or last[1] != call[1] or options.get("enable_graph"):
            return False
        if not (isinstance(value, Tensor) and entry.is_tensor and entry.value.device == value.device):
            return False
        if size is None and options["on_epoch"]:
            return False
        results.update_metrics(key, value.detach(), 1 if size is None else size)
        return True

    def _note_step_value(self, results: Any, hook: str, name: str) -> None:
        if self.place is not None and results.training:
            value = ResultInternals(results[key := f"{hook}.{name}"]).step_value
            if isinstance(value, Tensor):
                self._step_values.setdefault(key, {})[self.place] = value

    def _agreed(self, records: list[Record]) -> Record:
        first = records[0]
        options, values = first.options, [record.value for record in records if record.value is not None]
        if first.path is not None or options["rank_zero_only"]:
            return first
        stacked, reduction = torch.stack(values), _reduction_of(options["reduce_fx"])
        adds_up = options["sync_dist"] and reduction == "sum" and self.has_counters and not self.has_whole_lists
        if not adds_up and bool(((stacked == stacked[0]) | (stacked.isnan() & stacked[0].isnan())).all()):
            return first
        sizes = [record.options["batch_size"] for record in records]
        if reduction == "mean" and None not in sizes:
            return first._replace(value=(stacked * stacked.new_tensor(sizes)).sum() / sum(sizes))
        if reduction == "mean" and first.name not in self._warned:
            self._warned.add(first.name)
            warn(
                f"The ranks log different values as {first.name!r} in {first.hook}, so it is their mean, which depends "
                "on the number of devices. Log it in the step, use a torchmetrics object, or collect the steps' "
                "outputs in a list on the module."
            )
        return first._replace(value=_REDUCTIONS[reduction](stacked if stacked.is_floating_point() else stacked.float()))


def _reduction_of(given: Any) -> str:
    name = given.lower() if isinstance(given, str) else getattr(given, "__name__", "mean")
    return name if name in _REDUCTIONS else "mean"
