"""A sweep holds one model at a time."""

import gc
import weakref

import pytest
import torch
from support import Linear, assert_close, extended, rows, trainer

from abreast.callbacks import Callback, EarlyStopping, WeightAveraging
from abreast.testing import run_ranks
from abreast.testing.tasks import Regression


def sweep(strategy, trainer_first, precision="32-true"):
    """How many earlier models or weights are alive when each fit trains, and after its `del`."""
    gc.disable()
    earlier, in_training, afterwards = [], [], []

    class Counting(Regression):
        def on_update_end(self):
            in_training.append(sum(each() is not None for each in earlier))

    for trial in range(4):
        callbacks = [WeightAveraging(), EarlyStopping("val_loss")]
        model, job = (
            Counting(),
            trainer(
                strategy=strategy, default_root_dir=str(trial), callbacks=callbacks, logger=True, precision=precision
            ),
        )
        job.fit(model, rows(8), rows(4))
        job.validate(model, rows(4))
        earlier += map(weakref.ref, model._abreast_layout.units.mixed.values() if precision != "32-true" else ())
        earlier += weakref.ref(model), weakref.ref(model.net.head.weight), weakref.ref(job.optimizers[0])
        if trainer_first:
            del job, model
        else:
            del model, job
        afterwards.append(sum(each() is not None for each in earlier))
    return max(in_training), max(afterwards)


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [("single", 1), ("fsdp", 2), *(extended(name, 2) for name in ("ddp", "ddp_sharded", "pipeline"))],
)
def test_a_model_is_freed_when_it_is_deleted_and_at_the_latest_by_the_next_call(strategy, ranks):
    assert run_ranks(sweep, ranks, strategy, False) == [(0, 0)] * ranks
    for in_training, afterwards in run_ranks(sweep, ranks, strategy, True):
        assert in_training == 0
        # FSDP's own state refers to the model.
        assert afterwards == 0 or strategy in ("fsdp", "pipeline")


def test_what_mixed_precision_adds_to_fsdp_keeps_no_model_alive():
    assert [in_training for in_training, _ in run_ranks(sweep, 2, "fsdp", True, "bf16-mixed")] == [0, 0]


class Large(Linear):
    def __init__(self):
        super().__init__()
        self.ballast = torch.nn.Parameter(torch.zeros(3 << 20), requires_grad=False)


def test_a_large_model_in_a_cycle_of_the_users_is_freed_by_the_next_call():
    class Holding(Callback):
        def on_fit_start(self, trainer, module):
            self.trainer = trainer

    gc.disable()
    try:
        trainer(callbacks=Holding()).fit(model := Large(), rows(4))
        weight = weakref.ref(model.ballast)
        del model
        assert weight() is not None
        trainer().fit(Linear(), rows(4))
        assert weight() is None
    finally:
        gc.enable()


def test_a_module_still_has_its_trainer_when_the_script_has_not():
    trainer(max_steps=3).fit(model := Linear(), rows(20))
    assert (model.global_step, model.trainer.callback_metrics.keys()) == (3, {"loss"})
    assert model.trainer.model is model
    job = model.trainer
    assert job is model.trainer
    del job
    model.trainer.save_checkpoint("saved")
    assert_close(model.trainer.full_state_dict(), model.state_dict(), 0)
    trainer().fit(resumed := Linear(), rows(20), ckpt_path="saved")
    trainer().fit(whole := Linear(), rows(20))
    assert_close(resumed.state_dict(), whole.state_dict(), 0)
