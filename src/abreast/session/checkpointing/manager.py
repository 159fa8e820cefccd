"""Saving a fit's checkpoints when its ModelCheckpoints ask, and removing those that none of them keeps."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format import tree
from abreast.checkpoint.format.manifest import counts, read_manifest, remove_checkpoint
from abreast.checkpoint.writer import Writer
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.errors import CheckpointError, warn
from abreast.session.checkpointing.ranking import Ranking, Saved
from abreast.session.checkpointing.restore import Restorer
from abreast.session.checkpointing.snapshot import Fit, callback_keys, take_snapshot
from abreast.session.keeper import Boundary, Keeper
from abreast.trainer.model_checkpoint import ModelCheckpoint
from abreast.utils.heartbeat import heartbeat

_START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")


class CheckpointManager(Keeper):
    def __init__(
        self,
        fit: Fit,
        writer: Writer,
        folder: Folder | None,
        policies: Sequence[ModelCheckpoint],
        after_saving: Callable[[], None],
    ) -> None:
        self._fit = fit
        self._run = fit.run
        self._writer = writer
        self._folder = folder
        self._policies = policies if folder is not None else []
        self._after_saving = after_saving
        self._due: set[int] = set()
        self._failed = self._prepared = False
        self._restorer: Restorer | None = None
        self._saved = Ranking()
        # Those that may ever be removed. A save looks at no others, so its cost is the same however many are kept.
        self._removable: dict[int, Saved] = {}
        # The newest checkpoint while it is being written, and those that it is expected to displace.
        self._writing: tuple[Saved, list[Saved]] | None = None
        for policy in self._policies:
            policy.forget_all()

    @property
    def newest(self) -> Saved | None:
        return next(iter(self._saved.first(1)), None)

    def resume(self, restorer: Restorer, *, in_the_same_folder: bool) -> None:
        restorer.restore_position()
        has_start_hooks = any(map(self._run.hooks.has, _START_HOOKS))
        restorer.restore_state(final=not has_start_hooks)
        self._restorer = restorer if has_start_hooks else None
        if in_the_same_folder and self._policies:
            for saved, states in self._run.comm.on_first_rank(self._take_stock):
                self._remember([saved])
                for place, state in states.items():
                    self._policies[place].found_one(saved.step, state)

    def finish_resuming(self) -> None:
        if self._restorer is not None:
            self._restorer.restore_state(final=True)
            self._restorer = None

    def votes(self) -> list[float]:
        # Rank 0's clock decides, with one bit for each policy.
        first = self._run.comm.topology.rank == 0
        timed = sum(1 << place for place, policy in enumerate(self._policies) if first and policy.time_is_up())
        return [float(timed), float(self._writer.has_failed)]

    def count(self, votes: list[float]) -> None:
        timed, failed = votes
        if timed:
            self._due |= {place for place in range(len(self._policies)) if int(timed) >> place & 1}
        self._failed = self._failed or failed > 0

    def wants_metrics(self) -> bool:
        step = self._run.progress.global_step
        return any(policy.monitor is not None and policy.is_due_at_step(step) for policy in self._policies)

    def reached(self, boundary: Boundary, *, more_follows: bool = False) -> None:
        step, epochs = self._run.progress.global_step, self._run.progress.epoch
        if self._policies and not self._prepared:
            self._prepared = True
            self._writer.expect(self._fit.share_of_state())
        if self._failed:
            self.wait()
        self._due |= {place for place, policy in enumerate(self._policies) if policy.is_due(boundary, step, epochs)}
        if self._due and step and not more_follows and self._restorer is None:
            self._save([self._policies[place] for place in sorted(self._due)], again=boundary == "epoch")
            self._due.clear()
        if boundary == "end":
            self.wait()

    def freeze(self) -> None:
        self._fit.freeze()

    def wait(self) -> None:
        """Until the checkpoint that is being written is durable. A collective."""
        writing, self._writing = self._writing, None
        try:
            finite = self._writer.finish()
        except CheckpointError:
            if writing is not None:
                self._take_back(*writing)
            raise
        if writing is not None and finite is False:
            new, displaced = writing
            self._take_back(new, [saved for saved in displaced if saved.finite and saved.step != new.step])
            new.finite = False
            self._remember([new])
            warn(f"The weights in {new.path} are not finite. It displaces no checkpoint, and 'last' skips it.")

    def _save(self, policies: list[ModelCheckpoint], *, again: bool) -> None:
        assert self._folder is not None
        step, newest = self._run.progress.global_step, self.newest
        earlier = newest.scores if newest is not None and newest.step == step else {}
        if not again and all(
            p.identity in earlier and p.score_at(step) in (None, earlier[p.identity]) for p in policies
        ):
            return
        self.wait()
        claims = [p.claim(step) for p in self._policies if p in policies or p.identity in earlier]
        for claim in claims:
            claim["score"] = earlier.get(claim["by"]) if claim["score"] is None else claim["score"]
        if any(p.save_top_k == -1 and p.identity == claim["by"] for p in self._policies for claim in claims):
            # By no callback's name, so that those of a resumed run leave it alone.
            claims.append({"by": "save_top_k=-1", "monitor": None, "mode": "min", "score": None})
        folder = runs.step_folder(self._folder, step)
        new = Saved(str(folder), step, {claim["by"]: claim["score"] for claim in claims})

        def tidy(finite: bool) -> None:
            for saved in displaced:
                if saved.step != step and (finite or not saved.finite):
                    remove_checkpoint(runs.step_folder(folder.parent.parent, saved.step))
            for policy in self._policies if finite else ():
                policy.saved_one()
            self._after_saving()

        snapshot, complaints = take_snapshot(self._run.engine, self._run.comm, self._fit, claims)
        # First, since the write may finish at any moment.
        displaced = self._make_room_for(new)
        try:
            self._writer.start(folder, snapshot, tidy, in_run=True)
        except CheckpointError:
            self._take_back(new, displaced)
            raise
        self._writing = new, displaced
        if complaints:
            self.wait()
            raise _incomplete(folder, complaints)

    def _make_room_for(self, new: Saved) -> list[Saved]:
        """Count it among the run's checkpoints, and return those that then no longer are."""
        replaced = [saved for saved in [self._saved.get(new.step)] if saved is not None]
        self._forget(replaced)
        self._remember([new])
        others = (saved for saved in self._removable.values() if saved is not new)
        unwanted = [saved for saved in others if not any(policy.keeps(saved) for policy in self._policies)]
        self._forget(unwanted)
        return replaced + unwanted

    def _take_back(self, new: Saved, displaced: list[Saved]) -> None:
        self._forget([new])
        self._remember(displaced)

    def _remember(self, checkpoints: Iterable[Saved]) -> None:
        known = {policy.identity for policy in self._policies}
        for saved in checkpoints:
            self._saved.add(saved, -saved.step)
            if not saved.finite or known.issuperset(saved.scores):
                self._removable[saved.step] = saved
            for policy in self._policies:
                policy.remember(saved)

    def _forget(self, checkpoints: Iterable[Saved]) -> None:
        for saved in checkpoints:
            self._saved.discard(saved.step)
            self._removable.pop(saved.step, None)
            for policy in self._policies:
                policy.forget(saved)

    def _take_stock(self) -> list[tuple[Saved, dict[int, Any]]]:
        """The run's checkpoints, each with the states that it holds of the policies, by their places."""
        assert self._folder is not None
        keys = {id(callback): key for key, callback in callback_keys(self._fit.callbacks).items()}
        found = []
        for folder in runs.step_folders(self._folder):
            heartbeat.beats += 1
            if not counts(folder.sizes()):
                remove_checkpoint(folder)
                continue
            # One that is damaged, or that the run has fallen back behind, is left for its user to look at.
            with contextlib.suppress(CheckpointError):
                manifest = read_manifest(folder)
                step = manifest["step"] if manifest["kept_for"] else None
                # A copy under another step's name is the user's.
                if (
                    step is None
                    or step > self._run.progress.global_step
                    or folder != runs.step_folder(self._folder, step)
                ):
                    continue
                scores = {claim["by"]: claim["score"] for claim in manifest["kept_for"]}
                nodes = enumerate(manifest["callbacks"].get(keys[id(policy)]) for policy in self._policies)
                states = {place: tree.decode(node, {}) for place, node in nodes if node and not tree.keys_in(node)}
                found.append((Saved(str(folder), step, scores, manifest["finite"]), states))
        return found


def save_now(folder: Folder, writer: Writer, engine: Engine, comm: Communicator, fit: Fit | None) -> None:
    snapshot, complaints = take_snapshot(engine, comm, fit)
    writer.start(folder, snapshot)
    if not writer.finish():
        warn(f"The weights in {folder} are not finite.")
    if complaints:
        raise _incomplete(folder, complaints)


def _incomplete(folder: Folder, complaints: list[str]) -> CheckpointError:
    return CheckpointError(f"{complaints[0]} All else has been saved in {folder}.")
