"""Saving a fit's checkpoints when its ModelCheckpoints ask, and removing those that none of them keeps."""

import contextlib
from collections.abc import Callable, Sequence

from abreast.callbacks.model_checkpoint import ModelCheckpoint, Saved
from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.manifest import counts, read_manifest, remove_checkpoint
from abreast.checkpoint.writer import Writer
from abreast.core.communicator import Communicator
from abreast.core.engine import Engine
from abreast.core.errors import CheckpointError, warn
from abreast.core.keeper import Boundary, Keeper
from abreast.trainer.saving.restore import Restorer
from abreast.trainer.saving.snapshot import Fit, take_snapshot

_START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")


class RunKeeper(Keeper):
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
        self._saved: list[Saved] = []
        # The newest checkpoint while it is being written, and the run's checkpoints should it not be finite.
        self._writing: tuple[Saved, list[Saved]] | None = None
        self._note([])

    @property
    def newest(self) -> Saved | None:
        return self._saved[-1] if self._saved else None

    def resume(self, restorer: Restorer, *, in_the_same_folder: bool) -> None:
        restorer.restore_position()
        has_start_hooks = any(map(self._run.hooks.has, _START_HOOKS))
        restorer.restore_state(final=not has_start_hooks)
        self._restorer = restorer if has_start_hooks else None
        if in_the_same_folder and self._policies:
            self._note(self._run.comm.on_first_rank(self._take_stock))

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
                self._note([saved for saved in writing[1] if saved is not writing[0]])
            raise
        if writing is not None and finite is False:
            writing[0].finite = False
            self._note(writing[1])
            warn(f"The weights in {writing[0].path} are not finite. It displaces no checkpoint, and 'last' skips it.")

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
        others = [saved for saved in self._saved if saved.step != step]
        kept = {True: self._still_wanted([*others, new]), False: [*(saved for saved in others if saved.finite), new]}

        def tidy(finite: bool) -> None:
            for saved in others:
                if saved not in kept[finite]:
                    remove_checkpoint(runs.step_folder(folder.parent.parent, saved.step))
            for policy in self._policies:
                policy.saved_one()
            self._after_saving()

        draft, complaints = take_snapshot(self._run.engine, self._run.comm, self._fit, claims)
        before = self._saved
        # First, since the write may finish at any moment.
        self._note(kept[True])
        try:
            self._writer.start(folder, draft, tidy)
        except CheckpointError:
            self._note(before)
            raise
        self._writing = new, kept[False]
        if complaints:
            self.wait()
            raise _incomplete(folder, complaints)

    def _still_wanted(self, saved: list[Saved]) -> list[Saved]:
        wanted = [each for policy in self._policies for each in policy.to_keep(saved)]
        known = {policy.identity for policy in self._policies}
        return [each for each in saved if each in wanted or (each.finite and not known.issuperset(each.scores))]

    def _note(self, saved: list[Saved]) -> None:
        self._saved = saved
        for policy in self._policies:
            policy.saved = saved

    def _take_stock(self) -> list[Saved]:
        assert self._folder is not None
        found = []
        for folder in runs.step_folders(self._folder):
            if not counts(folder.sizes()):
                remove_checkpoint(folder)
                continue
            # One that is damaged, or that the run has fallen back behind, is left for its user to look at.
            with contextlib.suppress(CheckpointError):
                manifest = read_manifest(folder)
                if manifest["kept_for"] and manifest["step"] <= self._run.progress.global_step:
                    scores = {claim["by"]: claim["score"] for claim in manifest["kept_for"]}
                    found.append(Saved(str(folder), manifest["step"], scores, manifest["finite"]))
        return found


def save_now(folder: Folder, writer: Writer, engine: Engine, comm: Communicator, fit: Fit | None) -> None:
    draft, complaints = take_snapshot(engine, comm, fit)
    writer.start(folder, draft)
    if not writer.finish():
        warn(f"The weights in {folder} are not finite.")
    if complaints:
        raise _incomplete(folder, complaints)


def _incomplete(folder: Folder, complaints: list[str]) -> CheckpointError:
    return CheckpointError(f"{complaints[0]} All else has been saved in {folder}.")
