"""Writing a checkpoint in the background. Each rank writes its files, and rank 0 then makes them count."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from abreast.checkpoint.folder import Folder, reason
from abreast.checkpoint.format import manifest as manifests
from abreast.checkpoint.format import shard_files
from abreast.checkpoint.format.manifest import MANIFEST, UNFINISHED
from abreast.checkpoint.format.schema import TENSOR_FILE
from abreast.checkpoint.format.tensor_file import SLAB_BYTES
from abreast.checkpoint.ownership import keep_copy_of_manifest, replaceable_files
from abreast.checkpoint.shards import LocalShards
from abreast.checkpoint.staging import Stage, WritePlan, assign, metadata_of
from abreast.distributed.communicator import Communicator
from abreast.errors import CheckpointError, listed
from abreast.utils.heartbeat import heartbeat
from abreast.utils.spans import span

_POLL_SECONDS = 0.005
WEIGHTS = "model/"


@dataclass
class Snapshot:
    """One rank's part of a checkpoint."""

    tensors: dict[str, LocalShards]
    # Sent to rank 0, and given in rank order to `compose`, which makes the manifest's content of them.
    notes: Any
    compose: Callable[[list[Any]], dict[str, Any]]
    # The keys of the weights that training changes.
    trainable: set[str]


@dataclass
class _Earlier:
    """What the folder contained before a write. Only rank 0 knows."""

    names: set[str] = field(default_factory=set)
    # The files that an earlier save wrote, and that this save may therefore replace or remove.
    own: set[str] = field(default_factory=set)

    @property
    def is_a_checkpoint(self) -> bool:
        """If so, that checkpoint stays valid until the new manifest replaces its manifest."""
        return manifests.counts(self.own)

    def suffix(self) -> str:
        """Keeps the new tensor files' names apart from all that are there."""
        matches = filter(None, map(TENSOR_FILE.fullmatch, self.names))
        newest = max((int(match[1][2:]) if match[1] else 1 for match in matches), default=int(self.is_a_checkpoint))
        return f"-v{newest + 1}" if newest else ""


@dataclass
class _Write:
    folder: Folder
    key: str
    earlier: _Earlier
    files: dict[str, dict[str, LocalShards]]
    trainable: set[str]
    content: dict[str, Any]
    afterwards: Callable[[bool], None] | None
    verdict: dict[str, Any] = field(default_factory=dict)


@span("purpose", "a checkpoint")
class Writer:
    def __init__(self, comm: Communicator, store: dist.Store | None) -> None:
        """The background threads talk through `store`, since the communicator is training's."""
        self._comm = comm
        self._rank, self._size = comm.topology.rank, comm.topology.world_size
        self._store = store or dist.HashStore()
        self._stage = Stage()
        self._write: _Write | None = None
        self._thread: threading.Thread | None = None
        self._warming: threading.Thread | None = None
        self._abandoned = threading.Event()

    @property
    def has_failed(self) -> bool:
        return self._write is not None and bool(self._write.verdict.get("errors"))

    def expect(self, size: int) -> None:
        """Get memory ready, in the background, for about this many bytes of this rank's."""
        if size > SLAB_BYTES and self._warming is None and self._write is None:
            options = {"pinned": self._comm.device.type == "cuda"}
            self._warming = threading.Thread(
                target=self._stage.warm, args=(size,), kwargs=options, name="abreast-writer"
            )
            self._warming.start()

    def start(
        self,
        folder: Folder,
        snapshot: Snapshot,
        afterwards: Callable[[bool], None] | None = None,
        *,
        in_run: bool = False,
    ) -> None:
        """A collective. `afterwards` runs on rank 0 once the checkpoint is durable, and is told if it is finite.

        `in_run` says that the folder is one of a run's, where files with a checkpoint's names are never the user's.
        """
        assert self._write is None
        parts = self._comm.gather_object((metadata_of(snapshot.tensors), snapshot.notes))
        with heartbeat.busy("saving"):
            earlier, content, orders = (
                _plan(folder, snapshot, parts, in_run) if self._rank == 0 else (_Earlier(), {}, [])
            )
        order = self._comm.scatter_object(orders)
        if isinstance(order, str):
            raise CheckpointError(order)
        key, share = order
        with heartbeat.busy("saving"):
            if self._warming is not None:
                self._warming.join()
            files = self._stage.copy(snapshot.tensors, share)
        self._write = _Write(folder, key, earlier, files, snapshot.trainable, content, afterwards)
        self._thread = threading.Thread(target=self._run, args=(self._write,), name="abreast-writer")
        self._thread.start()

    @span("collective")
    def finish(self) -> bool | None:
        """Wait until the latest checkpoint is durable, and say whether its weights are finite. All ranks agree."""
        if self._thread is None or self._write is None:
            return None
        while self._thread.is_alive():
            # In short waits, so that signals are handled.
            self._thread.join(0.05)
        write, self._write, self._thread = self._write, None, None
        # Rank 0 may host the store, so it must not exit before all ranks have read the verdict.
        self._comm.reduce_values([0])
        if write.verdict["errors"]:
            raise CheckpointError(
                f"The checkpoint {write.folder} could not be written: {listed(write.verdict['errors'], 3)}. "
                "Earlier checkpoints are unharmed. Repair that, and resume with ckpt_path='last'."
            )
        return bool(write.verdict["finite"])

    def close(self, patience: float) -> None:
        """After an error: let a write finish, but wait only so long for ranks that may be gone."""
        if self._warming is not None:
            self._warming.join()
        if self._thread is not None:
            self._thread.join(patience)
            self._abandoned.set()
            self._thread.join()
        self._write = self._thread = None

    def _run(self, write: _Write) -> None:
        try:
            if self._rank == 0:
                self._post(write, "open", self._attempt(lambda: _open(write)))
            opened = self._await(write, "open")
            part = opened if opened["errors"] else self._attempt(lambda: _write_files(write))
            self._post(write, str(self._rank), part)
            if self._rank == 0:
                parts = [self._await(write, str(rank)) for rank in range(self._size)]
                self._post(write, "verdict", self._conclude(write, parts))
            write.verdict = self._await(write, "verdict")
        except Exception as error:
            write.verdict = {"errors": [f"rank {self._rank}: {reason(error)}"]}

    def _conclude(self, write: _Write, parts: list[dict[str, Any]]) -> dict[str, Any]:
        errors = list(dict.fromkeys(error for part in parts for error in part["errors"]))
        finite = all(part.get("finite") for part in parts)
        if not errors:
            files = {name: entry for part in parts for name, entry in part["files"].items()}
            errors = self._attempt(lambda: _commit(write, files, finite))["errors"]
        with contextlib.suppress(OSError, CheckpointError), heartbeat.busy("saving"):
            if errors:
                _discard(write)
            elif write.afterwards is not None:
                write.afterwards(finite)
        return {"errors": errors, "finite": finite}

    def _attempt(self, work: Callable[[], dict[str, Any] | None]) -> dict[str, Any]:
        try:
            with heartbeat.busy("saving"):
                return {"errors": [], **(work() or {})}
        except Exception as error:
            return {"errors": [f"rank {self._rank}: {reason(error)}"]}

    def _post(self, write: _Write, name: str, message: Mapping[str, Any]) -> None:
        self._store.set(f"save/{write.key}/{name}", json.dumps(message))

    def _await(self, write: _Write, name: str) -> dict[str, Any]:
        key, delay = f"save/{write.key}/{name}", _POLL_SECONDS / 8
        while not self._store.check([key]):
            if self._abandoned.wait(delay := min(2 * delay, _POLL_SECONDS * self._size, 0.5)):
                raise OSError("another rank has left")
        message: dict[str, Any] = json.loads(self._store.get(key))
        return message


def _plan(
    folder: Folder, snapshot: Snapshot, parts: list[Any], in_run: bool
) -> tuple[_Earlier, dict[str, Any], list[tuple[str, WritePlan] | str]]:
    """What is there, the manifest's content, and for each rank what it is to write, or why nothing can be."""
    metadata, notes = zip(*parts, strict=True)
    try:
        earlier = _inspect(folder, in_run)
        table, shares = assign(list(metadata), earlier.suffix())
    except CheckpointError as error:
        return _Earlier(), {}, [str(error)] * len(parts)
    key = str(time.time_ns())
    return earlier, snapshot.compose(list(notes)) | {"tensors": table}, [(key, share) for share in shares]


def _inspect(folder: Folder, in_run: bool) -> _Earlier:
    try:
        sizes = folder.sizes()
        return _Earlier(
            set(sizes), set(filter(manifests.is_ours, sizes)) if in_run else replaceable_files(folder, sizes)
        )
    except NotADirectoryError:
        raise CheckpointError(f"{folder} is a file, and a checkpoint is a folder. Choose another path.") from None
    except OSError as error:
        raise CheckpointError(f"The checkpoint {folder} could not be written: {reason(error)}.") from None


def _open(write: _Write) -> None:
    if MANIFEST in write.earlier.names - write.earlier.own:
        keep_copy_of_manifest(write.folder)
    if not write.earlier.is_a_checkpoint:
        write.folder.make()
        write.folder.write(UNFINISHED, [])


def _write_files(write: _Write) -> dict[str, Any]:
    weights = (
        (slab, key in write.trainable)
        for tensors in write.files.values()
        for key, local_shards in tensors.items()
        if key.startswith(WEIGHTS) and local_shards.dtype.is_floating_point and local_shards.dtype.itemsize > 1
        for slab in local_shards.shards[0].values.reshape(-1).split(SLAB_BYTES // 4)
    )
    finite = all(_is_sound(*weight) for weight in weights)
    files = {name: shard_files.write_file(write.folder, name, tensors) for name, tensors in write.files.items()}
    return {"files": files, "finite": finite}


def _is_sound(values: torch.Tensor, trainable: bool) -> bool:
    # A mask may well hold infinities.
    return all(bound.isfinite() if trainable else not bound.isnan() for bound in torch.aminmax(values))


def _commit(write: _Write, files: dict[str, Any], finite: bool) -> None:
    folder, present = write.folder, write.folder.sizes()
    if unseen := [name for name, entry in files.items() if present.get(name) != entry["bytes"]]:
        raise OSError(f"it cannot see {listed(unseen, 2)}; all ranks must share the folder")
    if write.earlier.is_a_checkpoint and not finite:
        with contextlib.suppress(CheckpointError):
            finite_before = manifests.read_manifest(folder)["finite"]
            if finite_before:
                raise OSError("the weights are not finite, and those that it would replace are")
    folder.replace(MANIFEST, [manifests.encode_manifest(write.content | {"finite": finite, "files": files})])
    folder.remove(*filter(TENSOR_FILE.fullmatch, write.earlier.own))
    folder.remove(UNFINISHED)


def _discard(write: _Write) -> None:
    """Give back the room that a failed write took."""
    planned = {chunk["file"] for entry in write.content["tensors"].values() for chunk in entry["chunks"]}
    if not write.earlier.is_a_checkpoint:
        # A manifest that was there and is not a save's stays.
        created = {MANIFEST, UNFINISHED} - write.earlier.names
        manifests.remove_checkpoint(write.folder, planned | created | write.earlier.own)
        return
    # The write may have failed only after its manifest took the old one's place.
    with contextlib.suppress(manifests.DamagedError):
        planned -= manifests.read_manifest(write.folder)["files"].keys()
    write.folder.remove(*planned)
