"""Which run a Session continues, if any, and which folder it writes to."""

from collections.abc import Callable
from contextlib import ExitStack

from abreast.checkpoint import runs
from abreast.checkpoint.choice import best_of, find_run, newest_intact, open_meant
from abreast.checkpoint.folder import Folder, Location
from abreast.checkpoint.reader import Checkpoint
from abreast.distributed.communicator import Communicator
from abreast.errors import inform
from abreast.launch import restarts
from abreast.session.run_folder import RunFolder
from abreast.session.state import RunState
from abreast.utils.spans import span

# A restarted job's earlier rank 0 may be on a node that is cut off, and that takes this long to give up.
_LOCK_PATIENCE_SECONDS = 120.0


@span("purpose", "a checkpoint")
class RunFinder:
    """Its methods are collectives.

    Args:
        writes: Whether the Session will write anything, and so needs a folder to itself.
        is_monitored: Whether "best" may go by the metric of this name.
    """

    def __init__(
        self,
        root: Folder,
        state: RunState,
        comm: Communicator,
        stack: ExitStack,
        *,
        writes: bool,
        is_monitored: Callable[[str], bool],
    ) -> None:
        self._root, self._state, self._comm, self._stack = root, state, comm, stack
        self.writes, self._is_monitored = writes, is_monitored
        self._attempts: dict[str, str] = {}
        # The folder of an earlier run that this one goes on in, locked.
        self.continued: RunFolder | None = None
        # K of an earlier attempt of this job that ended before its first checkpoint.
        self.first_update_size: int | None = None

    def find_restarted(self) -> Checkpoint | None:
        """A job that its launcher has started again goes on where it was, wherever it first began."""
        comm = self._comm
        if not self.writes:
            return None
        everyones = comm.gather_object(restarts.attempts())
        attempts = self._attempts = {name: value for each in reversed(everyones) for name, value in each.items()}
        run = comm.on_first_rank(lambda: runs.run_of_an_earlier_attempt(self._root, attempts) if attempts else None)
        if run is None:
            return None
        self.continued = self._locked(run, _LOCK_PATIENCE_SECONDS)
        self.first_update_size = comm.on_first_rank(lambda: runs.record_of(run).get("update_size"))
        checkpoint = newest_intact(run, comm)
        if checkpoint is None:
            inform(f"abreast: this job has been restarted before {run} had a checkpoint.")
        return checkpoint

    def find(self, path: Location) -> Checkpoint | None:
        """The checkpoint to resume. None only for "last", where nothing has been saved."""
        comm, root = self._comm, self._root
        run, named = comm.on_first_rank(lambda: find_run(path, root, self._state.folder))
        if path == "best" and run is not None:
            named = comm.on_first_rank(lambda: best_of(run, self._is_monitored))
        # From an older checkpoint, a new run branches off, so that the later ones stay.
        at_its_end = run is not None and (
            named is None or comm.on_first_rank(lambda: runs.checkpoints_in(run)[-1:]) == [named]
        )
        if run is not None and at_its_end and self.writes and run.parent.parent == root and self.continued is None:
            self.continued = self._locked(run)
        if named is not None:
            return self.open(str(named))
        checkpoint = None if run is None else newest_intact(run, comm)
        if checkpoint is None and path != "last":
            return self.open(path)
        if checkpoint is None:
            inform(f"abreast: no checkpoint has been written under {root}, so this run starts afresh.")
        return checkpoint

    def open(self, path: Location) -> Checkpoint:
        """A checkpoint that must exist, to take weights from."""
        return open_meant(path, self._root, self._state.folder, self._comm, self._is_monitored)

    def folder_for_training(self, update_size: int, *, saves: bool) -> RunFolder | None:
        self._state.folder = None
        if not self.writes:
            return None
        folder = self.continued or self._locked(RunFolder.make(self._root, self._comm))
        self._state.folder = folder.folder
        folder.adopt(self._attempts, update_size)
        if saves:
            folder.require_writable_by_all()
        return folder

    def folder_for_evaluation(self) -> RunFolder:
        """The latest run's, or else a new one."""
        self._state.folder = self._state.folder or RunFolder.make(self._root, self._comm)
        return RunFolder(self._state.folder, self._comm, self._stack)

    def _locked(self, run: Folder, patience: float = 0) -> RunFolder:
        folder = RunFolder(run, self._comm, self._stack)
        folder.lock(patience)
        return folder
