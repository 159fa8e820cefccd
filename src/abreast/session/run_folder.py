"""A run's folder for the length of a call: locked, known to be writable, and with a local place for loggers."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder, reason
from abreast.checkpoint.lock import LOCK, InUseError, locked
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError, listed, warn
from abreast.utils.heartbeat import heartbeat

_NOT_MIRRORED = (LOCK, runs.RECORD)


class RunFolder:
    def __init__(self, folder: Folder, comm: Communicator, stack: contextlib.ExitStack) -> None:
        self.folder = folder
        self._comm = comm
        self._stack = stack
        self._mirror: Path | None = None

    @staticmethod
    def make(root: Folder, comm: Communicator) -> Folder:
        return comm.on_first_rank(lambda: runs.new_run(root))

    def lock(self, patience: float = 0) -> None:
        """`patience` is in seconds, for a holder that is known to be on its way out."""

        def take() -> None:
            deadline = time.monotonic() + patience
            while True:
                try:
                    return self._guarded(lambda: self._stack.enter_context(locked(self.folder)))
                except InUseError:
                    if time.monotonic() >= deadline:
                        raise
                with heartbeat.busy("waiting for the run's folder"):
                    time.sleep(0.5)

        self._comm.on_first_rank(take)

    def adopt(self, attempts: Mapping[str, str], update_size: int | None = None) -> None:
        self._comm.on_first_rank(lambda: self._guarded(lambda: runs.adopt_run(self.folder, attempts, update_size)))

    def require_writable_by_all(self) -> None:
        """Now, and not when the first checkpoint is due."""
        folder, name = self.folder / runs.CHECKPOINTS, f".probe-{self._comm.topology.rank}"
        problem = None
        try:
            folder.make()
            folder.write(name, [b"probe"])
        except OSError as error:
            problem = f"Rank {self._comm.topology.rank} cannot write to {folder}: {reason(error)}."
        problems = self._comm.all_gather_object(problem)
        seen = self._comm.on_first_rank(lambda: [] if problem else list(folder.sizes()))
        with contextlib.suppress(OSError):
            folder.remove(name)
        unseen = [rank for rank in range(len(problems)) if f".probe-{rank}" not in seen]
        if unseen:
            cause = next(filter(None, problems), f"Rank 0 cannot see what rank {listed(unseen)} writes to {folder}.")
            raise ConfigurationError(f"{cause} Choose a default_root_dir that all ranks share and may write to.")

    def for_loggers(self) -> Path:
        """On rank 0. For a remote run, a local one whose files are sent there with each checkpoint and at the end."""
        if self.folder.local is not None:
            return self.folder.local
        self._mirror = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="abreast-")))
        for name, size in self.folder.sizes().items():
            if size and name not in _NOT_MIRRORED:
                (self._mirror / name).write_bytes(self.folder.read(name))
        self._stack.callback(self.upload)
        return self._mirror

    def upload(self) -> None:
        if self._mirror is not None and not self._mirror.is_dir():
            warn(f"The loggers' folder {self._mirror} has been removed, so no more logs reach {self.folder}.")
        for path in self._mirror.rglob("*") if self._mirror is not None else ():
            if self._mirror is not None and path.is_file():
                try:
                    self.folder.replace(str(path.relative_to(self._mirror)), [path.read_bytes()])
                except OSError as error:
                    warn(f"{path.name} could not be sent to {self.folder}: {reason(error)}.")

    def _guarded(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            raise ConfigurationError(
                f"Cannot write to {self.folder}: {reason(error)}. Choose another default_root_dir, and pass the "
                "checkpoint's folder as ckpt_path."
            ) from None
