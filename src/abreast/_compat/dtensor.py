"""torch's DTensor, without the cost of importing it."""

from torch import Tensor


def is_distributed(tensor: Tensor) -> bool:
    # By name, because importing DTensor takes most of a second.
    return type(tensor).__name__ == "DTensor"


def is_partial(tensor: Tensor) -> bool:
    """Whether a DTensor's value is still to be reduced over the ranks, as the norm of a sharded one is."""
    return any(placement.is_partial() for placement in tensor.placements)  # type: ignore[attr-defined]


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined]


def set_local(tensor: Tensor, values: Tensor) -> None:
    """Make `values` this rank's part of a DTensor, with no copy."""
    tensor._local_tensor = values  # type: ignore[attr-defined]


def local_offsets(tensor: Tensor) -> tuple[int, ...]:
    """Where this rank's part of a DTensor starts in the full tensor."""
    (chunk,) = tensor.__create_chunk_list__()  # type: ignore[attr-defined]
    return tuple(chunk.offsets)
