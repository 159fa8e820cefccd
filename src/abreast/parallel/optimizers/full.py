"""Stepping full parameters, for optimizers that must see more than a shard.

The optimizer goes on holding the model's own parameters. For the length of a step they are swapped for full copies.
If it treats each parameter by itself, as Muon does, one rank keeps that parameter's state and steps it. If it looks
across parameters, every rank steps them all.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from abreast._compat.dtensor import is_distributed
from abreast.checkpoint.shards import LocalShards, OptimizerState
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError, TrainingError, warn
from abreast.parallel.optimizers.owners import Owners
from abreast.parallel.optimizers.references import reachable, replace_tensors
from abreast.parallel.optimizers.traits import Traits, drop_state_tensors
from abreast.parallel.optimizers.transfer import Transfer
from abreast.utils.optimizers import parameters_of, wrap_step
from abreast.utils.patching import Patches


def warn_of_replicated_state(optimizer: Optimizer, traits: Traits, *, may_be_elementwise: bool) -> None:
    advice = " If its step treats each number by itself, set is_elementwise = True on it." if may_be_elementwise else ""
    warn(
        f"{type(optimizer).__name__} {traits.coupling}, so every rank keeps all of its state and steps all of its "
        f"parameters. The result is that of one process, but sharding saves no memory on them.{advice}"
    )


def refusal(optimizer: Optimizer, reason: str | None, way_out: str = "'ddp' or 'ddp_sharded'") -> ConfigurationError:
    return ConfigurationError(
        f"{type(optimizer).__name__} {reason}, so it cannot be run on a divided model. Use strategy={way_out}."
    )


class FullParameters(OptimizerState):
    """Stays attached to the optimizer after the fit, since the model stays sharded and the optimizer's state stays
    full.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        traits: Traits,
        comm: Communicator,
        shards_of: Callable[[Tensor, Tensor], LocalShards],
    ) -> None:
        """`shards_of` is `EngineState.held`."""
        if not traits.is_probed:
            raise refusal(optimizer, traits.coupling)
        self._optimizer, self._traits, self._comm, self._shards_of = optimizer, traits, comm, shards_of
        self._transfer = Transfer(comm, shards_of)
        self._owners = None if traits.coupling else Owners(comm.topology)
        # Each parameter's full copy. Outside a step it has the shape alone, and takes no memory.
        self._full: dict[Tensor, Tensor] = {}
        self._originals: dict[Tensor, Tensor] = {}
        self._trained: set[Tensor] = set()
        # During a step: what undoes the swap, and the rank that has each parameter in full, or None for all ranks.
        self._swapped: ExitStack | None = None
        self._routes: dict[Tensor, int | None] = {}
        self._make_initial_state_full()
        lasting = Patches()
        wrap_step(optimizer, lasting, self._step)
        for name in traits.writers:
            lasting.wrap(optimizer, name, self._write)
        if traits.coupling:
            warn_of_replicated_state(optimizer, traits, may_be_elementwise=traits.coupling.startswith("sets weights"))

    def prepare(self) -> None:
        """The weights are about to change. For the length of a fit, the engine has this put gathered copies away."""

    def is_on_all_ranks(self) -> bool:
        """Whether they all run the code that is calling. For the length of a fit, the engine answers."""
        return True

    @contextmanager
    def shown(self) -> Iterator["FullParameters"]:
        """The optimizer holds the full copies, with or without values."""
        for parameter in parameters_of(self._optimizer):
            if parameter not in self._full:
                self._full[parameter] = full = nn.Parameter(self._placeholder(parameter), parameter.requires_grad)
                self._originals[full] = parameter
                vars(full).update({k: v for k, v in vars(parameter).items() if not isinstance(v, Tensor)})
        replace_tensors(self._optimizer, {id(parameter): full for parameter, full in self._full.items()})
        try:
            yield self
        finally:
            replace_tensors(self._optimizer, {id(full): parameter for parameter, full in self._full.items()})

    def original(self, parameter: Tensor) -> Tensor:
        return self._originals[parameter]

    def held(self, tensor: Tensor, parameter: Tensor | None = None) -> LocalShards:
        return LocalShards.full(tensor)

    def blank(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)

    def claim(self, parameters: list[Tensor]) -> list[Tensor]:
        return parameters if self._owners is None else self._owners.assign(parameters)

    def holds_state_of(self, parameter: Tensor) -> bool:
        return self._owners is None or not self._owners.is_anothers(parameter)

    def _make_initial_state_full(self) -> None:
        """What the optimizer made from the parameters when it was built, such as Lookahead's slow weights."""
        parameters = set(parameters_of(self._optimizer))
        tensors: list[Any] = [n for n in reachable(self._optimizer) if isinstance(n, Tensor) and n not in parameters]
        if self._comm.reduce_values([any(tensor.is_meta for tensor in tensors)])[0]:
            raise refusal(self._optimizer, "makes its state when it is built, from weights that are on other stages")
        full = {id(t): t.to(self._comm.device).full_tensor().to(t.device) for t in tensors if is_distributed(t)}
        replace_tensors(self._optimizer, full)

    def _placeholder(self, parameter: Tensor) -> Tensor:
        device = self._comm.device if parameter.is_meta else parameter.device
        return torch.zeros((), dtype=parameter.dtype, device=device).expand(self._shards_of(parameter, parameter).shape)

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._swapped is not None:
            return step(*args, **kwargs)
        args = tuple(self._with_model_back(each) if callable(each) else each for each in args)
        if callable(kwargs.get("closure")):
            kwargs["closure"] = self._with_model_back(kwargs["closure"])
        self._swap_in()
        try:
            result = step(*args, **kwargs)
        except BaseException:
            # With no collective, since the other ranks may not have failed.
            self._release()
            raise
        self._swap_out()
        return result

    def _write(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._swapped is not None:
            return method(*args, **kwargs)
        if not self.is_on_all_ranks():
            return self._run_without_weights(method, *args, **kwargs)
        result = self._step(method, *args, **kwargs)
        return self._around_block(result) if isinstance(result, AbstractContextManager) else result

    def _run_without_weights(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Ranks with no batch would not come to a gather. A call that has nothing to do needs none."""
        try:
            with self.shown():
                return method(*args, **kwargs)
        except RuntimeError as error:
            raise TrainingError(
                f"A method of {type(self._optimizer).__name__} sets the weights in a step or a batch hook, which only "
                "the ranks with a micro-batch run. Call it in a hook that all ranks run, such as on_validation_start."
            ) from error

    @contextmanager
    def _around_block(self, context: AbstractContextManager[Any]) -> Iterator[Any]:
        value = self._step(context.__enter__)
        yield value
        self._step(context.__exit__, None, None, None)

    def _with_model_back(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure runs the model, on the weights as the optimizer has left them so far, and gives new gradients."""

        def run(*args: Any, **kwargs: Any) -> Any:
            self._swap_out()
            result = closure(*args, **kwargs)
            self._swap_in()
            return result

        return run

    @torch.no_grad()
    def _swap_in(self) -> None:
        self.prepare()
        parameters = parameters_of(self._optimizer)
        flags = self._comm.reduce_values([parameter.grad is not None for parameter in parameters], "max")
        with_gradient = [parameter for parameter, flag in zip(parameters, flags, strict=True) if flag]
        self._swapped = ExitStack()
        self._swapped.enter_context(self.shown())
        if self._owners is None:
            self._trained.update(parameter for parameter in parameters if parameter.requires_grad)
            needed = [p for p in parameters if p in self._trained or self._traits.uses_idle_parameters]
            self._routes = dict.fromkeys(needed)
        else:
            self._owners.assign([self._full[parameter] for parameter in with_gradient])
            self._routes = {parameter: self._owners[self._full[parameter]] for parameter in with_gradient}
        gradients = {parameter: self._routes[parameter] for parameter in with_gradient if parameter in self._routes}
        self._transfer.survey(parameters)
        for parameter, values in self._transfer.gather(self._routes, lambda parameter: parameter).items():
            self._full[parameter].data = values.to(self._full[parameter].device)
        for parameter, values in self._transfer.gather(gradients, lambda parameter: parameter.grad).items():
            self._full[parameter].grad = values.to(self._full[parameter].device)
        for parameter, full in self._full.items():
            full.requires_grad_(parameter.requires_grad)
            if not self.holds_state_of(full):
                drop_state_tensors(self._optimizer, full)

    @torch.no_grad()
    def _swap_out(self) -> None:
        self._transfer.scatter(self._routes, self._full)
        increment_version(list(self._routes))
        for parameter in self._routes if self._owners is None else ():
            # As SAM's first step clears them, for the second backward pass.
            if (gradient := self._full[parameter].grad) is None:
                parameter.grad = None
            elif parameter.grad is not None:
                self._transfer.copy_own_part(gradient, parameter.grad, parameter)
        self._release()

    def _release(self) -> None:
        if self._swapped is not None:
            self._swapped.close()
        self._swapped = None
        for full in self._full.values():
            full.grad, full.data = None, full.new_zeros(()).expand(full.shape)
