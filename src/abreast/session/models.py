"""Handing models to a strategy, which builds an engine for them."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from abreast._compat.huggingface import register_recordable_outputs
from abreast._compat.modules import unwrap_compiled
from abreast.config import Settings
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.engine.construction import gradient_hooks_kept
from abreast.engine.spec import ModelSpec, specified
from abreast.errors import ConfigurationError
from abreast.parallel.blocks import ModelGroup
from abreast.parallel.full_state import unshard_model
from abreast.parallel.layout import is_sharded
from abreast.parallel.optimizers.references import reachable, replace_tensors
from abreast.strategies import Strategy
from abreast.utils.optimizers import parameters_of
from abreast.utils.randomness import RandomState


def build_engine(
    strategy: Strategy,
    comm: Communicator,
    settings: Settings,
    module: nn.Module,
    spec: ModelSpec,
    root: Callable[[], tuple[nn.Module, ModelSpec]] | None = None,
) -> Engine:
    """Run `spec.build`, and lay the model out. `root` gives the model, if that is only a part of `module`."""
    with specified(module, spec), strategy.construction(module, comm, settings):
        strategy.configure_model(module, comm, settings)
        model, model_spec = (module, spec) if root is None else root()
        with specified(model, model_spec), gradient_hooks_kept(model):
            engine = strategy.build_engine(model, comm, settings)
    register_recordable_outputs(model)
    return engine


class Models:
    """The models of a hand-written loop. One engine runs them all, so each new model lays the others out again."""

    def __init__(self, strategy: Strategy, comm: Communicator) -> None:
        self._strategy, self._comm = strategy, comm
        self.by_name: dict[str, nn.Module] = {}
        self.spec = ModelSpec()
        self._root: nn.Module | None = None
        # For each parameter that a layout may have replaced: its model's name, and its own.
        self._origins: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def require_new(self, given: object, name: str) -> None:
        if not callable(given):
            raise ConfigurationError(f"setup_model takes an nn.Module, or a function that builds one, not {given!r}.")
        if any(unwrap_compiled(given)[0] is model for model in self.by_name.values()):
            raise ConfigurationError(f"This {type(given).__name__} has been set up already. Call setup_model once.")
        if name in self.by_name or not name.isidentifier() or hasattr(ModelGroup(), name):
            raise ConfigurationError(f"{name!r} is taken, or cannot be a layer's name. Give the model another name.")

    def add(self, given: nn.Module | Callable[[], nn.Module], name: str, settings: Settings) -> Engine:
        """The engine for all the models so far. Any earlier one must have been closed."""
        group, earlier = ModelGroup(), self._root
        is_built = isinstance(given, nn.Module)
        if not is_built:
            # Each rank keeps some of the weights that it has drawn, so all must draw the same.
            self._comm.broadcast_object(RandomState(self._comm.device)).restore(self._comm.device)
        self._note_parameters()

        def build() -> None:
            if earlier is not None:
                unshard_model(earlier, self._comm, keep_partitions=True)
            self._take(given if is_built else given(), name)
            for each in self.by_name.items():
                group.add_module(*each)

        def root() -> tuple[nn.Module, ModelSpec]:
            self._root = self.by_name[name] if earlier is None else group
            return self._root, self.spec

        if is_built and (earlier is None or not is_sharded(earlier)):
            build()
            return build_engine(self._strategy, self._comm, settings, *root())
        return build_engine(self._strategy, self._comm, settings, group, ModelSpec(build), root)

    def prefix_of(self, model: nn.Module | None) -> str:
        """What the names of its weights begin with in the engine's module."""
        names = [name for name, known in self.by_name.items() if known is model]
        if model is not None and not names:
            raise ConfigurationError(f"This {type(model).__name__} is not one that setup_model has returned.")
        return f"{names[0]}." if names and len(self.by_name) > 1 else ""

    def follow_replacements(self, optimizer: Optimizer) -> None:
        """Sharding replaces parameters. Point an optimizer that was built before that at the new ones."""
        parameters, replacements = parameters_of(optimizer), {}
        for parameter in filter(self._origins.__contains__, parameters):
            model, name = self._origins[parameter]
            if (current := self.by_name[model].get_parameter(name)) is not parameter:
                replacements[id(parameter)] = current
        if not replacements:
            return
        own = set(map(id, parameters))
        if any(isinstance(node, Tensor) and node.ndim and id(node) not in own for node in reachable(optimizer)):
            raise ConfigurationError(
                f"{type(optimizer).__name__} has made its state from parameters that setup_model has since replaced "
                "with shards. Build it after the last call of setup_model."
            )
        replace_tensors(optimizer, replacements)

    def _take(self, given: object, name: str) -> None:
        model, compiler = unwrap_compiled(given)
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"The function for setup_model must return an nn.Module, not {model!r}.")
        self.by_name[name] = model
        self.spec = replace(self.spec, compiler=compiler or self.spec.compiler)
        self._note_parameters([name])

    def _note_parameters(self, models: list[str] | None = None) -> None:
        for model in models or self.by_name:
            for name, parameter in self.by_name[model].named_parameters():
                self._origins[parameter] = model, name
