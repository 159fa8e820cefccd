"""Blocks that use their weights in all the ways that autocast allows, and a plain autocast loop to compare with."""

import copy
import math
import weakref

import torch
from support import Linear, rows, trainer
from torch import nn
from torch.nn import functional

WIDTH = 16


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.middle(self.norm(x)).relu())

    def middle(self, x):
        return self.up(x)


class Transposed(Block):
    def middle(self, x):
        return x @ self.up.weight.T + x @ self.up.weight.t().mT


class Convolution(Block):
    def __init__(self):
        super().__init__()
        self.up = nn.Conv1d(1, 1, 3, padding=1)

    def middle(self, x):
        return self.up(x[:, None])[:, 0]


class Attention(Block):
    def __init__(self):
        super().__init__()
        self.up = nn.MultiheadAttention(WIDTH, 2)

    def middle(self, x):
        return self.up(x, x, x)[0]


class Router(Block):
    """Leaves autocast, as the gate of a mixture of experts does."""

    def middle(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.up(x.to(self.up.weight.dtype))


class Normalised(Block):
    def middle(self, x):
        return functional.linear(x, self.up.weight / self.up.weight.norm())


class Branching(Block):
    """Only some batches, and so only some ranks, need the float32 values."""

    def middle(self, x):
        return self.up(x) if x[0, 0] > 0 else x * self.up.weight.diagonal()


class Clamped(Block):
    def middle(self, x):
        self.up.weight.data.clamp_(-0.2, 0.2)
        return self.up(x)


class Reassigned(Block):
    def middle(self, x):
        self.up.weight.data = self.up.weight.data.clamp(-0.2, 0.2)
        return self.up(x)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight[0]

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient * weight[0], functional.pad((gradient * x).sum(0, keepdim=True), (0, 0, 0, WIDTH - 1))


class OwnFunction(Block):
    def middle(self, x):
        return Product.apply(x, self.up.weight)


class Hooked(Block):
    def middle(self, x):
        if not getattr(self, "is_hooked", False):
            self.is_hooked = bool(self.up.weight.register_hook(lambda gradient: gradient / 2))
        return self.up(x)


class Functional(Block):
    def middle(self, x):
        mapped = torch.vmap(self.up)(x) + torch.func.jvp(self.up, (x,), (x,))[1]
        (slope,) = torch.autograd.grad(mapped.sum(), self.up.weight, retain_graph=True)
        return mapped + slope[0] + copy.deepcopy(self.up.weight).detach()[0]


COMPILABLE = Block, Transposed, Convolution, Attention, Router, Normalised, Branching, Clamped, Reassigned
BLOCKS = *COMPILABLE, OwnFunction, Hooked


class Stack(Linear):
    def __init__(self, block):
        self.block = block
        super().__init__()

    def build(self):
        return nn.Sequential(nn.Linear(6, WIDTH), nn.Sequential(*(self.block() for _ in range(3))), nn.Linear(WIDTH, 2))

    def loss(self, batch):
        return functional.mse_loss(self.net(batch[0]).float(), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.125)


def by_hand(block, device, count):
    """Two micro-batches in an update. With sizes that are powers of two, any order of the sum gives the same bits."""
    model = Stack(block).to(device)
    optimizer, batches = model.configure_optimizers(), list(rows(count))
    for first in range(0, len(batches), 2):
        optimizer.zero_grad()
        for batch in (update := batches[first : first + 2]):
            with torch.autocast(device, torch.bfloat16, cache_enabled=False):
                loss = model.loss([each.to(device) for each in batch])
            (loss / len(update)).backward()
        optimizer.step()
    return {name: value.cpu() for name, value in model.state_dict().items()}


def gaps_to_a_plain_loop(device, blocks, strategy="fsdp", options=None, count=20):
    """On each rank. The last update leaves one of them idle."""
    gaps = {}
    for block in blocks:
        job = trainer(
            accelerator=device, strategy=strategy, precision="bf16-mixed", global_batch_size=8, **options or {}
        )
        job.fit(Stack(block), rows(count))
        actual, expected = job.full_state_dict(), by_hand(block, device, count)
        gaps[block.__name__] = max(
            [float((value - expected[name]).abs().max()) for name, value in actual.items()] or [0]
        )
    return gaps


def memory_and_traffic(device, precision, options=None):
    """In bytes for each parameter: what forward keeps for backward, and what one gather of a block sends."""

    class Wide(Linear):
        def build(self):
            return nn.Sequential(*(Block(256) for _ in range(4)))

        def loss(self, batch):
            saved = weakref.WeakSet()
            keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(storage_of(t)) or t, lambda t: t)
            with keeping, profile:
                loss = self.net(batch[0][:1, :1].expand(1, 256)).float().square().mean()
            self.kept = sum(storage.nbytes() for storage in saved)
            return loss

    def storage_of(tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return tensor.untyped_storage()

    job, model = trainer(accelerator=device, strategy="fsdp", precision=precision, max_steps=1, **options or {}), Wide()
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
    job.fit(model, rows(8))
    # Its first input is what a gather has brought.
    gathers = [event for event in profile.events() if event.name == "fsdp::split_with_sizes_copy"]
    sent = [math.prod(e.input_shapes[0]) * {"float": 4, "unsigned char": 1}[e.input_dtypes[0]] for e in gathers]
    size = sum(parameter.numel() for parameter in model.parameters())
    return model.kept / size, max(sent) / (size / 4)
