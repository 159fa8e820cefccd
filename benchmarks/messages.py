"""Counts a 32-block model's messages and projects their time onto a cluster. Also counts pipelines' idle time."""

import math
import sys
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from abreast.parallel.pipeline.schedules import SCHEDULES, idle_share
from abreast.testing import run_ranks

sys.path.insert(0, str(Path(__file__).parent / "speed"))
LATENCY, BYTES_A_SECOND = 1e-3, 1e9


class Messages(TorchDispatchMode):
    """By operator. A message's bytes are those of its larger side."""

    def __init__(self):
        super().__init__()
        self.counts, self.sizes = Counter(), Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "c10d" in function.namespace and "wait" not in function.name():
            kind = "all-reduce" if "allreduce" in function.name() else "gather or scatter"
            sides = ([leaf for leaf in tree_leaves(side) if isinstance(leaf, torch.Tensor)] for side in arguments)
            self.counts[kind] += 1
            self.sizes[kind] += max(sum(tensor.nbytes for tensor in side) for side in sides)
        return function(*arguments, **options or {})


def count(contender, update):
    """From the start of one update's forward pass to that of the next. On 5 ranks, none is exchanged directly."""
    import contenders
    from work import WORK

    contenders.RANK, contenders.RANKS = dist.get_rank(), dist.get_world_size()
    model, totals = WORK["32 blocks"].model(), []
    with Messages() as messages:
        model.register_forward_pre_hook(lambda *_: totals.append((messages.counts.copy(), messages.sizes.copy())))
        field, name = contender
        batches = WORK["32 blocks"].batches((update + 2) * contenders.RANKS)
        contenders.run(contenders.FIELDS[field][name], model, batches, "cpu")
    return [after - before for before, after in zip(totals[update], totals[update + 1], strict=True)]


def seconds(counts, sizes, ranks):
    """With recursive halving and doubling, and no overlap. An all-reduce is a reduce-scatter and an all-gather."""
    return sum(
        (2 if kind == "all-reduce" else 1)
        * (counts[kind] * math.log2(ranks) * LATENCY + sizes[kind] * (ranks - 1) / ranks / BYTES_A_SECOND)
        for kind in counts
    )


if __name__ == "__main__":
    print("| Loop | Gathers and scatters | All-reduces | MB | 64 ranks | 512 ranks |")
    for title, contender, update in (
        ("FSDP2 by hand", ("fsdp, fused", "by hand, fused"), 3),
        ("`fsdp`, negotiating", ("fsdp, fused", "Abreast"), 1),
        ("`fsdp`, static schedule", ("fsdp, fused", "Abreast"), 3),
        ("DDP by hand", ("ddp, tuned", "tuned loop"), 3),
        ("`ddp`", ("ddp, tuned", "Abreast"), 3),
    ):
        counts, sizes = run_ranks(count, 5, contender, update, timeout=300)[0]
        times = " | ".join(f"{1e3 * seconds(counts, sizes, ranks):.0f} ms" for ranks in (64, 512))
        numbers = f"{counts['gather or scatter']} | {counts['all-reduce']} | {sizes.total() / 1e6:.2f}"
        print(f"| {title} | {numbers} | {times} |")
    print(f"\n| Ranks | Micro-batches | {' | '.join(SCHEDULES)} |")
    for ranks, micro_batches in (2, 4), (4, 8), (4, 16), (8, 32):
        shares = " | ".join(f"{idle_share(name, ranks, micro_batches):.3f}" for name in SCHEDULES)
        print(f"| {ranks} | {micro_batches} | {shares} |")
