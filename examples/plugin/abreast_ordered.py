"""A strategy plug-in: sums are taken in float64 and in rank order, so no network's layout changes their rounding.

`pip install examples/plugin` makes it `strategy="ordered"`.
"""

import torch
import torch.distributed as dist

from abreast.strategies import Communicator, Strategy


class OrderedCommunicator(Communicator):
    """Three collectives are all that gradients, metrics, data and decisions need."""

    def all_reduce(self, tensor, op="sum"):
        own = tensor.detach().to(self.device).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.topology.world_size)]
        dist.all_gather(parts, own)
        combine = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum}[op]
        total = parts[0].double() if own.is_floating_point() else parts[0]
        for part in parts[1:]:
            total = combine(total, part)
        tensor.detach().copy_(total)

    def broadcast(self, tensor, source=0):
        sent = tensor.detach().to(self.device).contiguous()
        dist.broadcast(sent, source)
        tensor.detach().copy_(sent)

    def all_gather_object(self, value):
        values = [None] * self.topology.world_size
        dist.all_gather_object(values, value)
        return values


class OrderedStrategy(Strategy):
    name = "ordered"

    def connect(self, job, settings):
        # The base class starts or joins the ranks, and picks this one's device.
        comm = super().connect(job, settings)
        return comm if job.world_size == 1 else OrderedCommunicator(comm.topology, comm.device)
