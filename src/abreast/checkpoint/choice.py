"""Which checkpoint a `ckpt_path` means."""

import contextlib
import os
from collections.abc import Callable

from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder, Location, reason
from abreast.checkpoint.format.manifest import DamagedError, is_ours, read_manifest
from abreast.checkpoint.reader import Checkpoint, open_checkpoint
from abreast.distributed.communicator import Communicator
from abreast.errors import CheckpointError, warn
from abreast.utils.spans import span

WORDS = ("last", "best")


def find_run(given: Location, root: Folder, own: Folder | None) -> tuple[Folder | None, Folder | None]:
    """The run to look in, and the checkpoint if `given` names one outright. `own` is the Trainer's latest run."""
    try:
        if given in WORDS:
            return own if own is not None and runs.checkpoints_in(own) else runs.run_meant(root, str(given)), None
        # A link to one of a checkpoint's files means that checkpoint.
        folder = Folder.at(os.path.realpath(given) if os.path.islink(given) and os.path.isfile(given) else given)
        if is_ours(folder.name):
            folder = folder.parent
        if folder.name == runs.CHECKPOINTS and runs.step_folders(folder.parent):
            folder = folder.parent
        names = folder.sizes()
        if runs.CHECKPOINTS in names or runs.RECORD in names:
            return folder, None
        if "runs" in names and (run := runs.run_meant(folder, "last")) is not None:
            return run, None
        return runs.run_of(folder), folder
    except NotADirectoryError:
        return None, None if given in WORDS else Folder.at(given)
    except OSError as error:
        raise CheckpointError(
            f"Cannot look for checkpoints in {root if given in WORDS else given}: {reason(error)}."
        ) from None


@span("purpose", "a checkpoint")
def newest_intact(run: Folder, comm: Communicator) -> Checkpoint | None:
    """None only where no checkpoint was ever finished."""
    damage: list[str] = []
    not_finite = None
    for folder in reversed(comm.on_first_rank(lambda: runs.checkpoints_in(run))):
        try:
            checkpoint = open_checkpoint(folder, comm)
        except DamagedError as error:
            damage.append(str(error))
            continue
        if checkpoint.manifest["finite"]:
            passed_over = [*damage, *([f"{not_finite.folder} has non-finite weights."] if not_finite else [])]
            if passed_over:
                warn(f"Falling back to {folder}, the newest checkpoint that is sound. {' '.join(passed_over)}")
            return checkpoint
        not_finite = not_finite or checkpoint
    if damage and not_finite is None:
        raise DamagedError(
            f"Every checkpoint of {run} is damaged. Restore one, or leave ckpt_path out to start afresh. "
            + " ".join(damage)
        )
    return not_finite


def best_of(run: Folder, monitor: Callable[[str], bool]) -> Folder:
    """By the first of the run's monitored metrics for which `monitor` is true."""
    scored: dict[str, list[tuple[float, Folder]]] = {}
    for folder in runs.checkpoints_in(run):
        try:
            manifest = read_manifest(folder)
        except DamagedError as error:
            warn(f"{error} It is left out of the choice of the best.")
            continue
        for claim in manifest["kept_for"]:
            if claim["score"] is not None and manifest["finite"] and monitor(claim["monitor"]):
                sign = 1 if claim["mode"] == "min" else -1
                scored.setdefault(claim["monitor"], []).append((sign * claim["score"], folder))
    if not scored:
        raise CheckpointError(
            f"No checkpoint of {run} has a score, so none is the best. "
            "Train with ModelCheckpoint(monitor=...), or use 'last'."
        )
    return min(next(iter(scored.values())), key=lambda entry: entry[0])[1]


@span("purpose", "a checkpoint")
def open_meant(
    given: Location, root: Folder, own: Folder | None, comm: Communicator, monitor: Callable[[str], bool]
) -> Checkpoint:
    """For a reader that needs a checkpoint, and so cannot start afresh."""
    run, named = comm.on_first_rank(lambda: find_run(given, root, own))
    if given == "best" and run is not None:
        named = comm.on_first_rank(lambda: best_of(run, monitor))
    checkpoint = (
        open_checkpoint(named, comm) if named is not None else None if run is None else newest_intact(run, comm)
    )
    if checkpoint is None:
        raise CheckpointError(
            f"No checkpoint has been written under {run or root}. Train first, or give another folder."
        )
    return checkpoint


def seed_of(given: Location, root: Folder) -> int | None:
    """The seed of the run that `given` means, if any of its manifests can be read."""
    run, named = find_run(given, root, None)
    for folder in [named] if named is not None else runs.checkpoints_in(run) if run is not None else []:
        with contextlib.suppress(CheckpointError, KeyError):
            return int(read_manifest(folder)["settings"]["seed"])
    return None
