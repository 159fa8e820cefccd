"""torch's DTensor, without the cost of importing it."""

from torch import Tensor


def is_distributed(tensor: Tensor) -> bool:
    # By name, because importing DTensor takes most of a second.
    return type(tensor).__name__ == "DTensor"


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined]
