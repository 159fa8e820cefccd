"""A replaced trainer's call on ranks of its own, as in a notebook."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader, Dataset

from abreast.integrations import patch_library
from abreast.launch.launcher import Launcher
from abreast.launch.payload import Received
from abreast.session.remote_call import RemoteCall, call_remotely
from abreast.session.run_config import RunConfig
from abreast.session.state import RunState
from abreast.trainer.worker_result import WorkerResult
from abreast.utils.randomness import CPU, RandomState


class Shared(NamedTuple):
    """The caller's objects that the call changes."""

    module: nn.Module
    # Their attributes come back from rank 0, as the module's do.
    owners: Sequence[object]
    # What those may refer to. It is the caller's own again when they come back.
    kept: Sequence[object]


def call_on_new_ranks(
    launcher: Launcher, config: RunConfig, state: RunState, library: str, work: Callable[[], Any], shared: Shared
) -> Any:
    """Gives rank 0's result. `library` names a module that must be patched there."""
    module = shared.module
    own = {id(each) for each in (*shared.owners, *shared.kept, *module.modules(), *module.parameters())}
    parts = {
        f"{type(owner).__name__}.{name}": value
        for owner in (module, *shared.owners)
        for name, value in vars(owner).items()
        if not name.startswith("_")
    }
    call = RemoteCall(
        config,
        state,
        partial(_work, library, config, RandomState(CPU).state_dict(CPU), work),
        partial(_collect, config, shared),
    )

    def stays(value: object) -> bool:
        return id(value) in own or isinstance(value, Dataset | DataLoader)

    return call_remotely(launcher, call, parts, stays, lambda result: result.apply_to(module))


def _work(library: str, config: RunConfig, generators: dict[str, Any], work: Callable[[], Any]) -> Any:
    patch_library(import_module(library))
    config.locate()
    # The script's hooks may draw, as for a `random_split`.
    RandomState.load(generators, CPU)
    return work()


def _collect(config: RunConfig, shared: Shared, received: Received) -> WorkerResult | None:
    if config.job.rank:
        return None
    return WorkerResult.of(shared.module, shared.module.state_dict(), shared.owners, received)
