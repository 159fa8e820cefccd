"""What `torch.compile` is doing and how it was set up. Importing this does not import the compiler."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch._guards import CompileContext


def is_compiler_running() -> bool:
    """True also in code that the compiler itself calls, where `torch.compiler.is_dynamo_compiling` is False."""
    return CompileContext.try_get() is not None


def compiler_of(layer: nn.Module) -> Callable[..., Any] | None:
    """If the layer is what `torch.compile(module)` returned, a decorator that compiles with the same settings."""
    compiler: Callable[..., Any] | None = vars(layer).get("dynamo_ctx")
    return compiler


def uses_cuda_graphs(compiler: Callable[..., Any]) -> bool:
    context: Any = compiler_of(compiler(nn.Identity()))
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    options = context.compiler_config or {}
    return bool(options.get("triton.cudagraphs")) or getattr(backend, "compiler_name", None) == "cudagraphs"


def static_shapes() -> AbstractContextManager[Any]:
    """A context in which each new shape is compiled by itself, however many there are. Imports the compiler."""
    from torch._dynamo import config

    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 1 << 20)
    return config.patch({"automatic_dynamic_shapes": False, **limits})  # type: ignore[no-any-return]
