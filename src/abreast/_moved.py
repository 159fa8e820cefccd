"""Import paths of the first release whose public classes now live elsewhere. Pickles name them too."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module, and the modules that have its names now. One with none was only a package.
_HOMES = {
    "callbacks.base": ["trainer.callback"],
    "callbacks.model_checkpoint": ["trainer.model_checkpoint"],
    "core": [],
    "core.communicator": ["distributed.communicator"],
    "core.datamodule": ["trainer.datamodule"],
    "core.engine": ["engine.base"],
    "core.errors": ["errors"],
    "core.held": ["checkpoint.shards"],
    "core.module": ["trainer.module"],
    "core.optimizers": ["utils.optimizers"],
    "core.progress": ["data.batch", "engine.base"],
    "core.settings": ["config"],
    "core.topology": ["config"],
    "core.watcher": ["loggers.base"],
    "lightning.callbacks.staged": ["lightning.callbacks.finetuning"],
    "lightning.callbacks.usual": ["lightning.callbacks.builtin"],
    "rehearsal": [],
    "rehearsal.check": ["tools.check.comparison"],
    "rehearsal.finders": ["tools.finders"],
    "strategies.deepspeed": [],
    "strategies.deepspeed.strategy": ["backends.deepspeed.strategy"],
    "strategies.engine": ["engine.torch_engine"],
    "strategies.horovod": ["backends.horovod.strategy"],
    "strategies.mesh": [],
    "strategies.mesh.layout": ["parallel.layout"],
    "strategies.mesh.strategy": ["strategies.mesh_strategy", "strategies.model_parallel"],
    "strategies.replicated": ["engine.replicated"],
    "strategies.xla": [],
    "strategies.xla.strategy": ["backends.xla.strategy"],
    "strategies.zero": ["strategies.ddp", "engine.zero1"],
}
# The types that an engine of a plug-in's receives and returns.
_RENAMED = {"Box": "Shard", "Held": "LocalShards", "Outcome": "StepResult", "Update": "GlobalBatch"}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_moved = name.startswith("abreast.") and name.removeprefix("abreast.") in _HOMES
        return ModuleSpec(name, self, is_package=True) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        for home in _HOMES[module.__name__.removeprefix("abreast.")]:
            names = {name: value for name, value in vars(import_module(f"abreast.{home}")).items() if name[0] != "_"}
            vars(module).update(names, **{old: names[new] for old, new in _RENAMED.items() if new in names})


def answer_to_old_paths() -> None:
    # First, since Python would take a folder that an earlier checkout has left behind for an empty package.
    sys.meta_path.insert(0, _Finder())
