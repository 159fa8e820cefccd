"""Activation checkpointing and compilation, block by block. Parameters keep their names."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast._compat.dynamo import compiler_of, uses_cuda_graphs
from abreast.errors import ConfigurationError, require_choice
from abreast.parallel.blocks import is_cache, repeated_blocks, size_of
from abreast.utils import generators
from abreast.utils.patching import PatchedMethod, Patches, method_of
from abreast.utils.randomness import CPU, RandomState


def checkpoint_blocks(
    module: nn.Module, patches: Patches, repeating: Callable[[nn.Module], AbstractContextManager[Any]]
) -> None:
    blocks = repeated_blocks(module)
    if not blocks:
        raise ConfigurationError(
            f"activation_checkpointing found no repeated blocks in {type(module).__name__}. Keep them in an "
            "nn.ModuleList or nn.Sequential, or call torch.utils.checkpoint.checkpoint yourself."
        )
    # Compiled code cannot trace the context of the second pass. Inside a layer that the user has compiled, the
    # checkpoint is left out of the graph, and the block is compiled again within it, as `compile=True` does.
    compilers = {
        inner: compiler
        for layer in module.modules()
        if (compiler := compiler_of(layer)) is not None
        for inner in layer.modules()
        if inner is not layer
    }
    for block in blocks.values():
        if block in compilers:
            forward = method_of(block, "forward")
            patches.set(block, "forward", PatchedMethod(compilers[block](forward), forward))
        own = [value for layer in block.modules() for value in vars(layer).values() if generators.is_generator(value)]
        contexts = partial(_contexts, own, partial(repeating, block))
        patches.wrap(block, "forward", torch.compiler.disable(partial(_checkpointed, contexts)))


def _contexts(own_generators: list[Any], repeating: Callable[[], AbstractContextManager[Any]]) -> tuple[Any, Any]:
    """The contexts of the forward pass and of its recomputation, which must draw the same random numbers.

    torch's checkpointing restores only torch's generators for the CPU and for the arguments' devices.
    """

    def save() -> Callable[[], None]:
        state, own = RandomState(CPU), [generators.get_state(generator) for generator in own_generators]

        def restore() -> None:
            state.restore(CPU)
            for generator, own_state in zip(own_generators, own, strict=True):
                generators.set_state(generator, own_state)

        return restore

    rewind = save()

    class SecondPass(ExitStack):
        # A class, since it is entered again for each backward pass through a retained graph.
        def __enter__(self) -> Any:
            self.callback(save())
            rewind()
            return self.enter_context(repeating())

    return nullcontext(), SecondPass()


def _checkpointed(contexts: Callable[[], Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # A transformers block would add its keys and values to the cache a second time.
    args = tuple(None if _is_empty_cache(value) else value for value in args)
    kwargs = {name: None if _is_empty_cache(value) else value for name, value in kwargs.items()}
    # As an argument, so that torch finds the device whose autocast state it must restore.
    return checkpoint(
        lambda named, *rest: forward(*rest, **named), kwargs, *args, use_reentrant=False, context_fn=contexts
    )


def _is_empty_cache(value: Any) -> bool:
    return is_cache(value) and not value.get_seq_length()


def compiler_for(backend: bool | str) -> Callable[..., Any]:
    name = backend if isinstance(backend, str) else "inductor"
    require_choice("compile back end", name, torch.compiler.list_backends(exclude_tags=()))
    return partial(torch.compile, backend=name)


def refuse_cuda_graphs(compiler: Callable[..., Any]) -> None:
    """Blocks share a graph, and a weight with no `.grad` adopts its output, which the next replay overwrites."""
    if uses_cuda_graphs(compiler):
        raise ConfigurationError(
            "The model is compiled block by block, and CUDA graphs then give wrong gradients. Use compile=True, or "
            "torch.compile(model, mode='max-autotune-no-cudagraphs')."
        )


def compile_blocks(module: nn.Module, patches: Patches, compiler: Callable[..., Any]) -> None:
    """Blocks of one class share their compiled code, and a strategy's hooks stay outside it."""
    for layer in _blocks_to_compile(module):
        forward = method_of(layer, "forward")
        patches.set(layer, "forward", PatchedMethod(compiler(forward), forward))


def compiled_layers(module: nn.Module, *, by_block: bool) -> list[nn.Module]:
    """The layers that the user has compiled, and with `by_block` those that `compile_blocks` does."""
    return [layer for layer in module.modules() if compiler_of(layer)] + (
        _blocks_to_compile(module) if by_block else []
    )


def _blocks_to_compile(module: nn.Module) -> list[nn.Module]:
    blocks = [block for block in repeated_blocks(module).values() if any(map(size_of, block.children()))]
    return blocks or _outermost_callables(module)


def _outermost_callables(module: nn.Module) -> list[nn.Module]:
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [layer for child in module.children() if size_of(child) for layer in _outermost_callables(child)]
