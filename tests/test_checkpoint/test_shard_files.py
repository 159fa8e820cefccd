"""Reading any shards from files that hold any others."""

import itertools
import random

import torch

from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format.shard_files import find_overlaps, read_into, write_file
from abreast.checkpoint.shards import LocalShards, Shard


def random_shards(tensor, rng):
    """Views that cover the tensor: a grid, in which some are empty, or runs of the flattened tensor as under ZeRO."""

    def intervals(size):
        return list(itertools.pairwise([0, *sorted(rng.choices(range(size + 1), k=rng.randrange(3))), size]))

    if rng.random() < 0.3:
        runs = [(start, tensor.view(-1)[start:stop]) for start, stop in intervals(tensor.numel())]
        return [shard for run in runs for shard in LocalShards.flat(tensor.shape, *run).shards]
    cells = itertools.product(*map(intervals, tensor.shape))
    return [Shard(tuple(start for start, _ in cell), tensor[(*itertools.starmap(slice, cell), ...)]) for cell in cells]


def test_each_element_is_read_once_from_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda handle: None)
    rng, folder = random.Random(0), Folder.at(tmp_path)
    for _ in range(200):
        shape = tuple(rng.choices(range(6), weights=[1, 4, 4, 4, 4, 4], k=rng.randrange(4)))
        stored, chunks = torch.rand(shape), []
        for number, (offsets, values) in enumerate(s for s in random_shards(stored, rng) if s.values.numel()):
            part = LocalShards(shape, stored.dtype, [Shard(offsets, values.contiguous())])
            assert write_file(folder, str(number), {"x": part})["bytes"] == folder.sizes()[str(number)]
            chunks.append({"file": str(number), "offsets": list(offsets), "sizes": list(values.shape)})
        loaded = torch.zeros(shape)
        shards = random_shards(loaded, rng)
        for overlap in find_overlaps(chunks, shards):
            overlap.target.add_(1)
        assert loaded.eq(1).all()
        manifest = {"tensors": {"x": {"dtype": "float32", "chunks": chunks}}}
        read_into(folder, manifest, {"x": LocalShards(shape, loaded.dtype, shards)})
        assert torch.equal(loaded, stored)


def test_a_shard_among_thousands_of_chunks_touches_only_its_own():
    chunks = [{"offsets": [2 * rank, 0], "sizes": [2, 3]} for rank in range(20_000)]
    overlaps = find_overlaps(chunks, [Shard((1001, 1), torch.zeros(3, 2))])
    assert [(each.chunk, each.offsets, each.target.shape) for each in overlaps] == [
        (500, [1, 1], (1, 2)),
        (501, [0, 1], (2, 2)),
    ]
