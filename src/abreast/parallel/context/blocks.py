"""Running a model's repeated blocks on this rank's part of each sequence."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from abreast._compat.autograd import is_in_function_forward
from abreast._compat.modules import move_hooks_outermost
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError, TrainingError
from abreast.parallel.blocks import class_of, is_cache, repeated_blocks
from abreast.parallel.context.attention import AcrossParts, UncuttableError
from abreast.parallel.context.causal_loss import split_causal_loss
from abreast.parallel.context.split import Split, SplitTensor, in_full, part_of
from abreast.parallel.context.trial import require_cuttable
from abreast.utils.nested import map_leaves
from abreast.utils.patching import Patches

# The keyword under which a `_Call` travels, so that activation checkpointing keeps it for its second pass.
_CALL = "_abreast_call"


def blocks_to_cut(module: nn.Module, default_axis: int | None) -> dict[str, int]:
    """Each block's sequence axis, by name. It is that of the nearest module around it that declares one."""
    axes = {}
    for name in repeated_blocks(module):
        axis, parts = default_axis, name.split(".")
        for depth in range(len(parts) + 1):
            around = module.get_submodule(".".join(parts[:depth]))
            is_of_transformers = hasattr(type(around), "get_input_embeddings") and hasattr(around, "config")
            axis = getattr(around, "sequence_axis", 1 if is_of_transformers else axis)
        if axis is not None:
            axes[name] = axis
    if not axes:
        raise ConfigurationError(
            f"Context parallelism cuts the sequence in a list of repeated blocks, and {type(module).__name__} has none "
            "with a known sequence axis. Set sequence_axis = 1 on the module that holds them, if their input is "
            "(batch, sequence, width). Otherwise use 'fsdp'."
        )
    return axes


def cut_blocks(module: nn.Module, axes: dict[str, int], comm: Communicator, patches: Patches) -> list[Any]:
    """Call it after FSDP has added its hooks, which then see only plain parts. Returns the hooks to remove."""
    split_causal_loss(module, comm, patches)
    handles = []
    for name, axis in axes.items():
        layer = module.get_submodule(name)
        block = _Block(name, layer, axis, comm)
        patches.wrap(layer, "forward", block.forward)
        handles.append(layer.register_forward_pre_hook(block.cut_inputs, prepend=True, with_kwargs=True))
        handles.append(layer.register_forward_hook(block.join_outputs, with_kwargs=True))
        move_hooks_outermost(layer, _is_the_users)
    return handles


def _is_the_users(hook: Callable[..., Any]) -> bool:
    """Such a hook must see the full sequence."""
    return not getattr(hook, "__module__", "").startswith(("abreast.", "torch.distributed."))


class _Call:
    def __init__(self, split: Split, trial: tuple[Split, Any, Any] | None) -> None:
        """`trial` has a short split, and the call's arguments for it, whole and in part."""
        self.split, self.trial = split, trial


class _Block:
    def __init__(self, name: str, layer: nn.Module, axis: int, comm: Communicator) -> None:
        self._name, self._layer, self._axis, self._comm = name, layer, axis, comm
        self._argument_names = list(inspect.signature(class_of(layer).forward).parameters)[1:]
        # The kinds of call that have passed a trial: the block's modes, and how its arguments are split.
        self._tried: set[tuple[Any, ...]] = set()
        # Arguments that have had no axis as long as the sequence. If they have one later, that is by chance.
        self._never_split: set[tuple[str, int]] = set()

    def cut_inputs(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, ranks = (*args, *kwargs.values()), self._comm.topology.world_size
        if not given or not self._is_to_be_split(hidden := given[0], given):
            return map_leaves(in_full, (args, kwargs))
        names = [*self._argument_names, *[""] * len(args)][: len(args)] + list(kwargs)
        layout: list[Any] = []

        def mapped(function: Callable[[Tensor, list[int], bool], Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
            def each(name: str, value: Any) -> Any:
                if not isinstance(value, Tensor):
                    return None if is_cache(value) else value
                is_mask = "mask" in name or "bias" in name
                dims = self._sequence_dims(name, value, hidden, is_mask)
                layout.append((name, *dims))
                return function(value, dims, is_mask)

            values = [map_leaves(partial(each, name), value) for name, value in zip(names, given, strict=True)]
            return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

        split, trial = Split(self._comm, hidden.shape[self._axis]), None
        own_args, own_kwargs = mapped(partial(_own_part, split))
        if (kind := (layer.training, torch.is_grad_enabled(), *layout)) not in self._tried:
            self._tried.add(kind)
            short = Split(self._comm, min(split.length, 4 * ranks + 3))
            with torch.no_grad():
                trial = short, mapped(partial(_shortened, short, False)), mapped(partial(_shortened, short, True))
        return own_args, own_kwargs | {_CALL: _Call(split, trial)}

    def _is_to_be_split(self, hidden: Any, arguments: tuple[Any, ...]) -> bool:
        if any(cache.get_seq_length() or not torch.is_grad_enabled() for cache in filter(is_cache, arguments)):
            # The cache is for generation, which needs all tokens' keys.
            return False
        is_a_sequence = isinstance(hidden, Tensor) and not hidden.is_nested and hidden.ndim > self._axis + 1
        # With one token, transformers would take a part for a step of generation, and not mask it.
        return is_a_sequence and hidden.shape[self._axis] >= 2 * self._comm.topology.world_size

    def forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (call := kwargs.pop(_CALL, None)) is None:
            return forward(*args, **kwargs)
        # A transformers layer checkpoints itself, inside its forward. That moves out here, around `AcrossParts`.
        if getattr(self._layer, "gradient_checkpointing", False) is True and self._layer.training:
            return checkpoint(partial(self._run, call, forward, **kwargs), *args, use_reentrant=False)
        return self._run(call, forward, *args, **kwargs)

    def _run(self, call: _Call, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        unchecked = Patches()
        if getattr(self._layer, "gradient_checkpointing", False) is True:
            unchecked.set(self._layer, "gradient_checkpointing", False)
        try:
            if call.trial is not None:
                (short, *arguments), call.trial = call.trial, None
                whole, in_part = (partial(forward, *own, **named) for own, named in arguments)
                require_cuttable(self._layer, whole, in_part, short, self._axis)
            with AcrossParts(call.split, self._axis):
                return forward(*args, **kwargs)
        except UncuttableError as error:
            raise TrainingError(
                f"Context parallelism cannot cut {self._name}, which {error}. Otherwise use 'fsdp', or set "
                "sequence_axis = None on blocks that are to run whole."
            ) from error.__cause__
        finally:
            unchecked.close()

    def join_outputs(self, layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if (call := kwargs.get(_CALL)) is None:
            return None

        def join(value: Any) -> Any:
            # Anything else, such as a bias for the next block's attention, has come from the full sequence.
            is_a_part = isinstance(value, Tensor) and value.shape[: self._axis + 1] == first.shape[: self._axis + 1]
            if is_a_part:
                # A reentrant checkpoint would give a history to the placeholder, and none to the part.
                if is_in_function_forward():
                    return call.split.gather(value, self._axis)
                return SplitTensor.of(value, call.split, self._axis)
            if isinstance(value, Tensor) and not any(value is given for given in (*args, *kwargs.values())):
                raise TrainingError(
                    f"Context parallelism cannot cut {self._name}, which returns a tensor of shape "
                    f"{tuple(value.shape)} that is not one value for each token. Use 'fsdp'."
                )
            return value

        first = next(iter((*args, *kwargs.values())))
        return map_leaves(join, output)

    def _sequence_dims(self, name: str, value: Tensor, hidden: Tensor, is_mask: bool) -> list[int]:
        """A mask may have two. Of several axes as long as the sequence, others have it where positions usually are."""
        if value is hidden:
            return [self._axis]
        dims = [dim for dim, size in enumerate(value.shape) if size == hidden.shape[self._axis]]
        if is_mask:
            # A mask for padding has a row for each sample, even if there are as many samples as tokens.
            is_by_sample = value.ndim == 2 and (dims != [0, 1] or "padding" in name)
            return [dim for dim in dims if dim >= (1 if is_by_sample else value.ndim - 2)]
        if not dims or (name, value.ndim) in self._never_split:
            self._never_split.add((name, value.ndim))
            return []
        usual = self._axis if value.shape == hidden.shape else value.ndim - 1 - value.is_floating_point()
        return [usual] if usual in dims else dims[:1]


def _own_part(split: Split, value: Tensor, dims: list[int], is_mask: bool) -> Tensor:
    return part_of(value, split, dims[0]) if dims and not is_mask else in_full(value)


def _shortened(short: Split, is_split: bool, value: Tensor, dims: list[int], is_mask: bool) -> Tensor:
    """A few tokens that all ranks have alike."""
    if isinstance(value, SplitTensor) and value.gathered is None:
        # Gathering it would keep it whole.
        split, dim = value.split_as
        value = split.gather(value.part.detach(), dim)
    for dim in dims:
        value = value.detach().narrow(dim, 0, short.length).clone()
    return _own_part(short, value, dims, is_mask) if is_split else value
