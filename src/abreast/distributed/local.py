"""The communicator of a process that runs alone."""

import torch
from torch import Tensor

from abreast.config import Topology
from abreast.distributed.communicator import Communicator, Reduction, T


class LocalCommunicator(Communicator):
    def __init__(self, device: torch.device) -> None:
        super().__init__(Topology(), device)

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> None:
        pass

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        pass

    def all_gather_object(self, value: T) -> list[T]:
        return [value]
