"""timm's optimizers and schedulers."""

import pytest
import timm.optim
import timm.scheduler
import torch
from optimizer_matrix import NOISY, check_column, documented, over_all, scheduled
from support import Linear, recorded_warnings, rows, trainer

from abreast.testing import preload

preload("timm")


def from_timm():
    simple = {name: over_all(getattr(timm.optim, name), lr=0.01) for name in ("Lars", "AdamP", "Adafactor", "Lamb")}
    makers = simple | {
        "Kron": over_all(timm.optim.get_optimizer_class("kron"), lr=0.01),
        "Muon": over_all(timm.optim.Muon, lr=0.02),
        "Lookahead": lambda task: timm.optim.Lookahead(torch.optim.AdamW(task.parameters(), 0.01), k=4),
        "CosineLRScheduler": scheduled(
            lambda optimizer: timm.scheduler.CosineLRScheduler(optimizer, 9, warmup_t=2, t_in_epochs=False)
        ),
    }
    return {f"timm.{name}": make for name, make in makers.items()}


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ("single", 1),
        *((name, 2) for name in ("ddp", "dp", "ddp_sharded", "fsdp", "tensor_parallel", "pipeline")),
        ("hsdp", 4),
    ],
)
def test_the_table_is_true(strategy, ranks):
    check_column(from_timm, strategy, ranks, NOISY)


def test_the_table_names_nothing_that_is_not_run():
    assert {name for name in documented("ddp") if name.startswith("timm.")} == set(from_timm())


def rates_by_epoch(**options):
    class Scheduled(Linear):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return optimizer, timm.scheduler.StepLRScheduler(optimizer, 1, 0.5, **options)

        def on_train_epoch_start(self):
            rates.append(self.optimizers().param_groups[0]["lr"])

    rates = []
    with recorded_warnings() as messages:
        trainer(max_epochs=3).fit(Scheduled(), rows(8))
    return rates, messages


def test_a_scheduler_is_told_the_epoch():
    assert rates_by_epoch() == ([0.1, 0.05, 0.025], [])


def test_one_that_counts_updates_and_is_stepped_by_epoch_gets_a_warning():
    assert "counts updates" in rates_by_epoch(t_in_epochs=False)[1][0]
