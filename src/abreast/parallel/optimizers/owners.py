"""Which rank keeps each parameter's optimizer state."""

from torch import Tensor

from abreast.config import Topology


def assign_owners(sizes: list[int], loads: list[int]) -> list[int]:
    """Give each size, largest first, to the rank with the least so far. Adds to `loads`."""
    owners = [0] * len(sizes)
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        owners[place] = min(range(len(loads)), key=loads.__getitem__)
        loads[owners[place]] += sizes[place]
    return owners


class Owners:
    """All ranks make the same calls, and so agree.

    A parameter gets an owner late, so frozen parameters do not count towards a rank's load.
    """

    def __init__(self, topology: Topology) -> None:
        self._rank = topology.rank
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * topology.world_size

    def __getitem__(self, parameter: Tensor) -> int:
        return self._owners[parameter]

    def assign(self, parameters: list[Tensor]) -> list[Tensor]:
        """Give each an owner unless it has one, and return this rank's."""
        new = [parameter for parameter in parameters if parameter not in self._owners]
        self._owners.update(zip(new, assign_owners([p.numel() for p in new], self._loads), strict=True))
        return [parameter for parameter in parameters if self._owners[parameter] == self._rank]

    def is_anothers(self, parameter: Tensor) -> bool:
        return self._owners.get(parameter, self._rank) != self._rank
