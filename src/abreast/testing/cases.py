"""The situations in which a strategy must give the single-process answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from abreast.testing import data, tasks

BATCH_SIZE = 4
# Divides by 1 and 2 ranks, but not by 3.
UPDATE_SIZE = 4


def _loader(dataset: Any, **options: Any) -> DataLoader[Any]:
    return DataLoader(dataset, batch_size=BATCH_SIZE, **options)


@dataclass(frozen=True)
class Case:
    task: Callable[[], tasks.Regression] = tasks.Regression
    # Both take the data rank and the number of data ranks, which only data that the user splits looks at.
    train: Callable[[int, int], DataLoader[Any]] = lambda *_: _loader(data.Rows(37))
    validation: Callable[[int, int], DataLoader[Any]] = lambda *_: _loader(data.Rows(19))
    options: Mapping[str, Any] = field(default_factory=lambda: {"global_batch_size": BATCH_SIZE * UPDATE_SIZE})
    split: bool = False
    seeded: bool = True
    # A run with noise is compared with Abreast on one process, reading this loader; no plain loop draws the same.
    alone: Callable[[], DataLoader[Any]] | None = None


def _sentences(count: int) -> Callable[[int, int], DataLoader[Any]]:
    return lambda *_: _loader(data.Sentences(count), collate_fn=data.pad)


def _own_share(count: int, rank: int, ranks: int) -> DataLoader[Any]:
    """Later ranks get ever more of the rows, so the ranks run out at different times."""
    start, stop = (count * place**2 // ranks**2 for place in (rank, rank + 1))
    return _loader(data.Stream(count, range(start, stop)))


def _noisy(workers: int) -> DataLoader[Any]:
    return _loader(data.Rows(37, noise=0.1), shuffle=True, num_workers=workers)


CASES: Mapping[str, Case] = {
    "uneven_sample_count": Case(),
    "fewer_samples_than_ranks": Case(
        train=lambda *_: _loader(data.Rows(1)), validation=lambda *_: _loader(data.Rows(1))
    ),
    "token_weights_with_accumulation_and_clipping": Case(
        tasks.Language,
        _sentences(53),
        _sentences(19),
        {"global_batch_size": BATCH_SIZE * 6, "gradient_clip_val": 0.2},
    ),
    "tied_and_frozen_weights": Case(tasks.TiedAndFrozen, _sentences(37), _sentences(19)),
    "branches": Case(tasks.Branching),
    "skipped_batches": Case(tasks.Skipping),
    "nan_on_one_rank": Case(train=lambda *_: _loader(data.Rows(37, poisoned=21))),
    "custom_sampler": Case(train=lambda *_: _loader(data.Rows(29), sampler=data.Repeating(29))),
    "custom_batch_sampler": Case(
        train=lambda *_: DataLoader(data.Rows(37), batch_sampler=data.uneven_batches(37)),
        options={"micro_batches_per_step": UPDATE_SIZE},
    ),
    "model_with_no_seed": Case(seeded=False),
    "stream_shared_by_ranks": Case(
        train=lambda *_: _loader(data.Stream(37)), validation=lambda *_: _loader(data.Stream(19))
    ),
    "stream_split_by_user": Case(train=partial(_own_share, 45), validation=partial(_own_share, 19), split=True),
    "dropout_shuffling_and_augmentation": Case(
        partial(tasks.Regression, dropout=0.3), lambda *_: _noisy(workers=2), alone=partial(_noisy, workers=0)
    ),
}
