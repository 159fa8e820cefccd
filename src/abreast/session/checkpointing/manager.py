"""Saving a run's checkpoints when its policies ask, and removing those that no policy keeps."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format import tree
from abreast.checkpoint.format.manifest import counts, read_manifest, remove_checkpoint
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.writer import Writer
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.errors import CheckpointError, warn
from abreast.session.checkpointing.loop_state import LoopState
from abreast.session.checkpointing.optimizers import require_same_optimizers
from abreast.session.checkpointing.policy import Boundary, CheckpointPolicy
from abreast.session.checkpointing.ranking import Ranking, Saved
from abreast.session.checkpointing.restore import Restorer
from abreast.session.checkpointing.snapshot import TrainState, take_snapshot
from abreast.session.run_folder import RunFolder
from abreast.utils.heartbeat import heartbeat
from abreast.utils.spans import span


@span("purpose", "a checkpoint")
class CheckpointManager:
    """Its methods are collectives, unless they say otherwise. With no `folder` it saves nothing."""

    def __init__(
        self,
        training: TrainState,
        loop: LoopState,
        writer: Writer,
        folder: RunFolder | None,
        policies: Sequence[CheckpointPolicy],
    ) -> None:
        self._training, self._loop, self._writer, self._folder = training, loop, writer, folder
        self._state, self._comm = training.state, training.comm
        self._policies = policies if folder is not None else []
        self._due: set[int] = set()
        # Whether any rank's write in the background is known to have failed.
        self.has_failed = False
        self._prepared = False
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

    @property
    def has_failed_here(self) -> bool:
        """Whether this rank knows that the write in the background has failed. No collective."""
        return self._writer.has_failed

    def resume(self, checkpoint: Checkpoint, *, in_the_same_folder: bool) -> None:
        optimization = self._training.optimization
        require_same_optimizers(checkpoint, optimization.optimizers, optimization.schedules)
        restorer = Restorer(checkpoint, self._training, self._loop)
        restorer.restore_position()
        restorer.restore_state(final=not self._loop.has_start_hooks)
        self._restorer = restorer if self._loop.has_start_hooks else None
        if in_the_same_folder and self._policies:
            for saved, states in self._comm.on_first_rank(self._list_checkpoints):
                self._remember([saved])
                for place, state in states.items():
                    self._policies[place].found_one(saved.step, state)

    def finish_resuming(self) -> None:
        """Reload the checkpoint after the start hooks.

        On resume they run again and may overwrite restored state, such as the learning rate. The checkpoint already
        includes their effect.
        """
        if self._restorer is not None:
            self._restorer.restore_state(final=True)
            self._restorer = None

    def policies_due_by_time(self) -> int:
        """One bit for each policy. Rank 0's clock decides. No collective."""
        policies = self._policies if self._comm.topology.rank == 0 else ()
        return sum([1 << place for place, policy in enumerate(policies) if policy.time_is_up()])

    def take_signals(self, due_by_time: int, *, write_failed: bool) -> None:
        """The sums over the ranks of `policies_due_by_time` and `has_failed_here`. No collective."""
        if due_by_time:
            self._due |= {place for place in range(len(self._policies)) if due_by_time >> place & 1}
        self.has_failed = self.has_failed or write_failed

    def needs_metrics(self) -> bool:
        """Whether this step's checkpoint is to be judged by a training metric. No collective."""
        step = self._state.global_step
        return any(policy.monitor is not None and policy.is_due_at_step(step) for policy in self._policies)

    def maybe_save(self, boundary: Boundary, *, more_follows: bool = False) -> None:
        """Save if a policy asks for it.

        `more_follows` says that another boundary comes before the next update, so one checkpoint can serve both.
        """
        step, epochs = self._state.global_step, self._state.epoch
        if self._policies and not self._prepared:
            self._prepared = True
            self._writer.expect(self._training.bytes_per_rank())
        if self.has_failed:
            self.wait()
        self._due |= {place for place, policy in enumerate(self._policies) if policy.is_due(boundary, step, epochs)}
        if self._due and step and not more_follows and self._restorer is None:
            self._save([self._policies[place] for place in sorted(self._due)], again=boundary == "epoch")
            self._due.clear()
        if boundary == "end":
            self.wait()

    def save(self) -> None:
        """Start to write a checkpoint for all policies, whether or not one is due."""
        if self._policies:
            self._save(list(self._policies), again=True)

    def snapshot_loop_state(self) -> None:
        """An epoch is being wound up early. A resumed run must go on from here, as if it had not been."""
        self._training.freeze(self._loop)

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

    def _save(self, policies: list[CheckpointPolicy], *, again: bool) -> None:
        assert self._folder is not None
        step, newest = self._state.global_step, self.newest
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
        folder, upload = runs.step_folder(self._folder.folder, step), self._folder.upload
        new = Saved(str(folder), step, {claim["by"]: claim["score"] for claim in claims})

        def tidy(finite: bool) -> None:
            for saved in displaced:
                if saved.step != step and (finite or not saved.finite):
                    remove_checkpoint(runs.step_folder(folder.parent.parent, saved.step))
            for policy in self._policies if finite else ():
                policy.saved_one()
            upload()

        snapshot, complaints = take_snapshot(self._training.engine, self._comm, self._training, self._loop, claims)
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

    def _list_checkpoints(self) -> list[tuple[Saved, dict[int, Any]]]:
        """The run's checkpoints, each with the states that it holds of the policies, by their places."""
        assert self._folder is not None
        found = []
        for folder in runs.step_folders(self._folder.folder):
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
                    or step > self._state.global_step
                    or folder != runs.step_folder(self._folder.folder, step)
                ):
                    continue
                scores = {claim["by"]: claim["score"] for claim in manifest["kept_for"]}
                nodes = enumerate(self._loop.saved_state_of(policy, manifest) for policy in self._policies)
                states = {place: tree.decode(node, {}) for place, node in nodes if node and not tree.keys_in(node)}
                found.append((Saved(str(folder), step, scores, manifest["finite"]), states))
        return found


def save_now(
    folder: Folder, writer: Writer, engine: Engine, comm: Communicator, training: TrainState | None, loop: LoopState
) -> None:
    """Into a folder of the user's choice, which no policy looks after. Returns once it is durable."""
    snapshot, complaints = take_snapshot(engine, comm, training, loop)
    writer.start(folder, snapshot)
    if not writer.finish():
        warn(f"The weights in {folder} are not finite.")
    if complaints:
        raise _incomplete(folder, complaints)


def _incomplete(folder: Folder, complaints: list[str]) -> CheckpointError:
    return CheckpointError(f"{complaints[0]} All else has been saved in {folder}.")
