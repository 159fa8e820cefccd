"""What autograd is doing at this moment."""

from collections.abc import Callable

import torch
from torch import Tensor

# Inside a backward pass: whether that pass will run the graph node.
will_execute_node = torch._C._will_engine_execute_node
# A context manager, inside which writes to the tensor do not raise its version.
preserve_version = torch.autograd._unsafe_preserve_version_counter


def is_in_function_forward() -> bool:
    """Whether this runs in an `autograd.Function`'s `forward`, as the first pass of a reentrant checkpoint does."""
    return not torch._C._is_fwd_grad_enabled()


def innermost_checkpoint() -> object:
    """A value that changes where an activation checkpoint of either kind begins."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True) or (None, None)
    return is_in_function_forward(), pack if getattr(pack, "__module__", "") == "torch.utils.checkpoint" else None


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_after_backward(function: Callable[[], None]) -> None:
    """From inside a backward pass: call the function when that pass ends, which may be nested in another."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_in_compiled_backward() -> bool:
    return type(torch._C._current_autograd_node()).__name__ == "CompiledFunctionBackward"


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
