"""One stage's part of a user's step.

Every stage calls the step from its start. The layers of earlier stages answer with placeholders, the stage's first
layer is given the activations that it was sent, and the step is stopped where the next stage's first layer is called.
So a pipeline needs no trace of the model and no hooks from its user, and takes any shapes.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from abreast._compat.autograd import is_in_function_forward, preserve_version
from abreast._compat.tensors import is_view
from abreast.errors import TrainingError
from abreast.parallel.pipeline.absent import AbsentWeight
from abreast.parallel.pipeline.side_outputs import AttributeWatch, SideOutput, run_watching_for_lost_losses
from abreast.utils.nested import leaves, map_leaves
from abreast.utils.patching import Patches
from abreast.utils.randomness import RandomState

_ADVICE = "Choose split_points where everything passes through the split layer's arguments, or use 'fsdp'."


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class _Tensor:
    """A leaf that stands for a tensor in a description of a layer's output."""

    def __init__(self, tensor: Tensor) -> None:
        self.spec = spec_of(tensor)


class _Sent:
    """A leaf that stands for one of the tensors which travel as side outputs."""

    def __init__(self, place: int) -> None:
        self.place = place


class _Call(NamedTuple):
    name: str
    # With a `_Tensor` for each tensor.
    output: Any
    # With a `_Sent` for each tensor.
    side_outputs: list[SideOutput]


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)


@dataclass
class StageMetadata:
    """What goes with the activations to the next stage."""

    specs: list[Spec]
    # Each layer that the stages so far have run.
    trail: list["_Call"]
    # How many of the tensors are arguments of the next layer. The others are the layers' side outputs.
    arguments: int
    # So that the next stage draws the dropout masks which one process would.
    random_state: RandomState


@dataclass
class Pass:
    stage: int = 0
    received: StageMetadata | None = None
    inputs: list[Tensor] = field(default_factory=list)
    trail: list[_Call] = field(default_factory=list)
    # The tensors in the side outputs of this stage and of earlier stages.
    side_tensors: list[Tensor] = field(default_factory=list)
    entered: bool = False
    # The indices of the inputs that replace the step's own tensors, which could not be filled in place.
    substituted: set[int] = field(default_factory=set)
    outputs: list[Tensor] = field(default_factory=list)
    to_send: StageMetadata | None = None


class _HandedOver(BaseException):
    """Not an `Exception`, so that the user's own `except` lets it through."""


class StageRunner:
    def __init__(
        self,
        module: nn.Module,
        chain: dict[str, int],
        rank: int,
        device: torch.device,
        patches: Patches,
        *,
        watches: bool,
    ) -> None:
        self._module = module
        self._device = device
        # The layers whose first training pass is still to be watched for losses that no later stage could see.
        self._unwatched = set(chain) if watches else set()
        self._pass: Pass | None = None
        self._in_backward = False
        # Each run of layers on one rank is a stage.
        stages = [list(names) for _, names in itertools.groupby(chain, chain.__getitem__)]
        self.last_stage, self._entries = len(stages) - 1, [names[0] for names in stages]
        # The first layer of the running stage, and that of the next.
        self._entry = self._entries[0]
        self._exit: str | None = None
        self._hooks = []
        for stage, names in enumerate(stages):
            for name in names:
                run = torch.compiler.disable(partial(self._run_layer, stage, name), recursive=False)
                patches.wrap(module.get_submodule(name), "forward", run)
            if stage and chain[names[0]] == rank:
                enter, first = torch.compiler.disable(partial(self._enter, stage)), module.get_submodule(names[0])
                self._hooks.append(first.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def forward(self, this: Pass, step: Callable[[], Tensor | None]) -> Tensor | None:
        """The step's loss if it ran to its end. Otherwise `this` holds what to send."""
        self._begin(this, in_backward=False)
        this.side_tensors = this.inputs[this.received.arguments :] if this.received else []
        try:
            loss = step()
        except _HandedOver:
            return None
        except RuntimeError as error:
            if "not have been used in the graph" not in str(error):
                raise
            raise TrainingError(
                "The step takes a gradient through the whole model, as a gradient penalty does, but each pipeline "
                "stage has only its own part of the graph. Use strategy='fsdp'."
            ) from error
        finally:
            self._pass = None
        if this.entered and self._exit is not None and loss is not None:
            raise TrainingError(f"The step ended without calling {self._exit}, where the next stage begins. {_ADVICE}")
        return loss

    def backward(self, this: Pass, run: Callable[[], None]) -> None:
        # Activation checkpointing calls this stage's layers again.
        self._begin(this, in_backward=True)
        try:
            run()
        finally:
            self._pass, self._in_backward = None, False

    def _begin(self, this: Pass, *, in_backward: bool) -> None:
        self._pass, self._in_backward, self._entry = this, in_backward, self._entries[this.stage]
        self._exit = self._entries[this.stage + 1] if this.stage < self.last_stage else None

    def _run_layer(self, stage: int, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (this := self._pass) is None:
            return forward(*args, **kwargs)
        if stage < this.stage:
            return self._run_earlier(this, name)
        if stage > this.stage:
            self._hand_over(this, name, args, kwargs)
        if this.stage and not this.entered:
            raise TrainingError(f"The step calls {name} before {self._entry}, where its stage begins. {_ADVICE}")
        return self._run_own(this, name, partial(forward, *args, **kwargs))

    def _run_earlier(self, this: Pass, name: str) -> Any:
        if this.entered:
            raise TrainingError(
                f"{name} is called after a later pipeline stage's layers. A step can run a pipelined model once, "
                "in order, so generate() and losses with two forward passes need another strategy, such as 'fsdp'."
            )
        trail = this.received.trail if this.received else []
        if len(this.trail) == len(trail) or trail[len(this.trail)].name != name:
            raise TrainingError(f"The pipeline's stages disagree on whether the step calls {name}. {_ADVICE}")
        this.trail.append(call := trail[len(this.trail)])
        for side in call.side_outputs:
            # A copy, which the step may change in place.
            value = map_leaves(lambda x: this.side_tensors[x.place].clone() if isinstance(x, _Sent) else x, side.value)
            side.put_on(self._module, value)
        return map_leaves(partial(self._placeholder, name), call.output)

    def _run_own(self, this: Pass, name: str, forward: Callable[[], Any]) -> Any:
        if self._in_backward or self._exit is None:
            this.entered = True
            return forward()

        def run() -> tuple[Any, list[SideOutput]]:
            watch = AttributeWatch(name, self._module.get_submodule(name))
            return forward(), watch.side_outputs()

        def sent(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            this.side_tensors.append(leaf.to(self._device))
            return _Sent(len(this.side_tensors) - 1)

        is_first = name in self._unwatched and torch.is_grad_enabled()
        self._unwatched -= {name} if is_first else set()
        output, side_outputs = run_watching_for_lost_losses(name, run) if is_first else run()
        this.entered = True
        described = [side._replace(value=map_leaves(sent, side.value)) for side in side_outputs]
        this.trail.append(_Call(name, map_leaves(_described, output), described))
        return output

    def _hand_over(self, this: Pass, name: str, args: Any, kwargs: Any) -> NoReturn:
        if name != self._exit:
            raise TrainingError(f"The step calls {name} before {self._exit}, where the next stage begins. {_ADVICE}")
        arguments = _tensors_in(args, kwargs)
        this.outputs = arguments + this.side_tensors
        this.to_send = StageMetadata(
            [*map(spec_of, this.outputs)], this.trail, len(arguments), RandomState(self._device)
        )
        raise _HandedOver

    def _enter(self, stage: int, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        this = self._pass
        if this is None or this.stage != stage:
            return None
        own = _tensors_in(args, kwargs)
        if not self._in_backward:
            if this.entered:
                return None
            received = this.inputs[: this.received.arguments] if this.received else []
            if this.received is None or [t.shape for t in own] != [t.shape for t in received]:
                raise TrainingError(f"The pipeline's stages disagree on how the step calls {self._entry}. {_ADVICE}")
            # Inside an autograd Function's forward, which has already tied itself to the placeholders.
            if any(tensor.requires_grad for tensor in this.inputs) and is_in_function_forward():
                raise TrainingError(
                    f"{self._entry} begins a pipeline stage, so it cannot run in a reentrant checkpoint. "
                    "Pass use_reentrant=False, or use Trainer(activation_checkpointing=True)."
                )
            this.entered = True
            AbsentWeight.writes_reach_owner = self._exit is not None
            this.received.random_state.restore(self._device)
            this.substituted = {i for i, pair in enumerate(zip(own, received, strict=True)) if not _fill(*pair)}
        replacements = {id(own[place]): this.inputs[place].clone() for place in this.substituted}
        return map_leaves(lambda leaf: replacements.get(id(leaf), leaf), (args, kwargs))

    def _placeholder(self, name: str, leaf: Any) -> Any:
        if not isinstance(leaf, _Tensor):
            return leaf
        shape, dtype, requires_grad = leaf.spec
        # NaN, so that a use of it other than through the split layer can never pass for a result.
        values = torch.full(shape, torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=self._device)
        if not (requires_grad and torch.is_grad_enabled()):
            return values
        values.requires_grad_().register_hook(partial(self._refuse_bypass, name))
        return values.clone()

    def _refuse_bypass(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            raise TrainingError(
                f"The output of {name} is used on a later pipeline stage, bypassing {self._entry}. {_ADVICE}"
            )


def _fill(own: Tensor, received: Tensor) -> bool:
    """Give the step's own tensor the received values and history, since it may be used again: `x + layer(x)`."""
    if is_view(own) or (own.is_leaf and own.requires_grad) or own.dtype != received.dtype:
        return False
    # An enclosing activation checkpoint has saved the tensor, and must see it as it is now.
    with preserve_version(own):
        own.detach_().copy_(received)
    return True


def _tensors_in(args: Any, kwargs: Any) -> list[Tensor]:
    return list({id(leaf): leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)}.values())


def _described(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Tensor(leaf)
    return leaf if isinstance(leaf, int | float | str) else None
