"""XLA, on two of its CPU devices. Each test has a fresh process, since SPMD cannot be switched off again."""

from contextlib import closing
from functools import partial

import optimizer_matrix
import pytest
import torch
from resuming import Rich, attempt, interrupted
from support import Linear, assert_close, error_of, plain_fit, recorded_warnings, rows, run, trainer, write
from test_engine.test_fast_paths import Poisoned, PoisonedNorm
from test_session.test_across_batch import Centred, Contrastive, fitted, one_pass_each
from test_session.test_own_loop import check_jobs, gan
from test_trainer.test_features import check_column, read_table
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from abreast._compat.clipping import intercept_clip_grad_norm
from abreast.callbacks import GradientNormMonitor
from abreast.testing import CASES, check_conformance, preload, run_ranks
from abreast.testing.data import Sentences, pad
from abreast.testing.tasks import Regression, TiedAndFrozen
from abreast.utils.patching import Patches

preload("torch_xla.distributed.spmd")


@pytest.mark.parametrize(("strategy", "devices"), [("xla", 1), ("xla", 2), ("xla_fsdp", 2)])
def test_matches_a_plain_loop(strategy, devices):
    check_conformance(strategy, CASES, 1, accelerator="xla", devices=devices)


@pytest.mark.parametrize("strategy", ["xla", "xla_fsdp"])
def test_a_session_matches_a_plain_loop(strategy):
    cases = ["token_weights_with_accumulation_and_clipping", "branches", "skipped_batches", "nan_on_one_rank"]
    check_conformance(strategy, cases, 1, through="session", accelerator="xla", devices=2)
    check_jobs(strategy, 1, [gan], accelerator="xla", devices=2)


def clipping_by_xlas_function():
    import torch_xla  # noqa: F401

    parameter, seen = nn.Parameter(torch.ones(1)), []
    parameter.grad = torch.full((1,), 4.0)
    with closing(Patches()) as patches:
        intercept_clip_grad_norm(patches.set, lambda given, _: seen.extend(each.grad.item() for each in given))
        nn.utils.clip_grad_norm_(iter([parameter]), 1)
    return nn.utils.clip_grad_norm_.__module__, seen, round(parameter.grad.item(), 3)


def test_xlas_own_clipping_is_seen_before_it_changes_a_gradient():
    assert run_ranks(clipping_by_xlas_function, 1) == [("torch_xla._patched_functions", [4.0], 1.0)]


@pytest.mark.parametrize("name", ["xla", "xla_fsdp"])
def test_the_table_is_true(name):
    run_ranks(check_column, 1, name, read_table()[name], timeout=240)


def with_muon_in_full_precision():
    """Its iteration in bfloat16 rounds otherwise on each kind of device, by far more than the table's tolerance."""
    torch.Tensor.bfloat16 = torch.Tensor.clone
    return optimizer_matrix.from_torch()


@pytest.mark.parametrize("strategy", ["xla", "xla_fsdp"])
def test_the_table_of_optimizers_is_true(strategy):
    optimizer_matrix.check_column(with_muon_in_full_precision, strategy, 1, accelerator="xla", devices=2)


def layout(tensor):
    import torch_xla

    return torch_xla._XLAC._get_xla_sharding_spec(tensor)


def steady(strategy, devices):
    from torch_xla.debug import metrics

    compiled = {}

    class Steady(Regression):
        def training_step(self, batch, batch_idx):
            self.batch_layout = layout(batch[0])
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            compiled[self.current_epoch] = metrics.metric_data("CompileTime")[0]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    model = Steady(dropout=0.1)
    options = {"max_epochs": 12, "global_batch_size": 12, "gradient_clip_val": 0.1, "log_every_n_steps": 3}
    job = trainer(accelerator="xla", strategy=strategy, devices=devices, **options)
    job.fit(model, rows(52), rows(8))
    weight = model.net.blocks[0].up.weight
    on_host = [name for name in metrics.counter_names() if name.startswith("aten::")]
    return compiled, on_host, [model.batch_layout, layout(weight), layout(job.optimizers[0].state[weight]["exp_avg"])]


@pytest.mark.parametrize(
    ("strategy", "devices", "split"),
    [("single", 1, [False] * 3), ("auto", 2, [True, False, False]), ("fsdp", "auto", [True] * 3)],
)
def test_a_steady_run_compiles_a_bounded_number_of_graphs(strategy, devices, split):
    ((compiled, on_host, layouts),) = run_ranks(steady, 1, strategy, devices)
    assert compiled[11] == compiled[1] <= 20, compiled
    assert on_host == []
    assert ["devices=[2" in text for text in layouts] == split


def there_and_back():
    model = TiedAndFrozen()
    for accelerator, devices in ("xla", 2), ("xla", 1), ("cpu", 1):
        job = trainer(accelerator=accelerator, devices=devices)
        job.fit(model, DataLoader(Sentences(4), 4, collate_fn=pad))
        assert model.net.head.weight is model.net.entry.weight
        assert model.net.head.weight.device.type == accelerator
        weights = job.full_state_dict()
        assert weights["net.head.weight"] is weights["net.entry.weight"]


def test_tied_weights_stay_tied_on_the_way_to_the_device_and_back():
    run_ranks(there_and_back, 1)


def refusals():
    def fit(**options):
        return error_of(lambda: trainer(**{"accelerator": "xla", **options}).fit(Linear(), rows(8)))

    assert "XLA's device here is CPU" in fit(accelerator="tpu")
    assert "devices=3, but XLA runs on one device or on all, and it has 2" in fit(devices=3)
    assert "contradicts strategy='xla'" in fit(accelerator="cpu", strategy="xla")
    assert "Use strategy='xla'" in fit(strategy="pipeline")
    assert "leave num_nodes out" in fit(num_nodes=2)
    trainer(accelerator="xla", devices=1).connect()
    assert "use one device count" in fit(devices=2)


def after_a_backward_pass():
    plain_fit(Linear(), rows(4))
    return error_of(trainer(accelerator="xla").fit, Linear(), rows(8))


def test_refusals():
    run_ranks(refusals, 1)
    assert "Call trainer.connect() before" in run_ranks(after_a_backward_pass, 1)[0]


def with_dropout(checkpointing):
    torch.manual_seed(0)
    job = trainer(accelerator="xla", devices=2, activation_checkpointing=checkpointing)
    job.fit(Regression(dropout=0.5), rows(12))
    return job.full_state_dict()


def test_a_blocks_second_pass_draws_the_masks_of_its_first():
    assert_close(run_ranks(with_dropout, 1, True)[0], run_ranks(with_dropout, 1, False)[0])


def small_batches():
    class Normed(Linear):
        def build(self):
            return nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.Linear(4, 2))

    job = trainer(accelerator="xla", devices=2)
    job.fit(Normed(), rows(7, batch_size=3))
    assert_close(job.full_state_dict(), plain_fit(Normed(), rows(7, batch_size=3)))


def test_batches_that_do_not_divide_and_one_too_small_to_split():
    run_ranks(small_batches, 1)


def test_a_device_count_is_all_that_a_user_types(tmp_path):
    script = """
        import os
        del os.environ["CPU_NUM_DEVICES"]
        from support import Linear, rows, trainer
        trainer(accelerator="xla", devices=4).fit(Linear(), rows(16))
    """
    code, output = run(write(tmp_path / "train.py", script), cwd=tmp_path)
    assert code == 0, output
    assert "xla on 4 XLA devices | 32-true | global batch 4 = 4 × 1 rank × 1" in output


class NoDropout(Rich):
    def __init__(self):
        super().__init__()
        for block in self.net.blocks:
            block.dropout = nn.Identity()


def test_a_resume_is_bit_for_bit(tmp_path):
    ((broken, unbroken),) = run_ranks(interrupted, 1, tmp_path, "fsdp", [2, 5], {"accelerator": "xla"}, timeout=200)
    assert_close(broken, unbroken, 0)


def test_checkpoints_pass_between_xla_and_the_cpu(tmp_path):
    attempt(tmp_path / "moved", stop=2, kind=NoDropout)
    run_ranks(partial(attempt, accelerator="xla", kind=NoDropout), 1, tmp_path / "moved", "fsdp", 6)
    assert_close(*(attempt(tmp_path / name, kind=NoDropout)[:2] for name in ("moved", "whole")))


def dropped_on_the_device(strategy, kind):
    class Viewing(kind):
        def on_train_start(self):
            self.views = self.state_dict()

    job = trainer(accelerator="xla", strategy=strategy, gradient_clip_val=0.5, callbacks=GradientNormMonitor())
    with recorded_warnings() as messages:
        job.fit(model := Viewing(), rows(40))
    assert job.past_calls.latest.engine.judges_on_device
    assert_close({name: view.cpu() for name, view in model.views.items()}, job.full_state_dict(), 0)
    return job.full_state_dict(), job.callback_metrics, messages


class Unusual(Poisoned):
    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters(), "amsgrad": True}, {"params": self.net[2].parameters()}]
        optimizer = torch.optim.Adam(groups, 0.01, (0.8, 0.9), 1e-4, weight_decay=0.1, maximize=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@pytest.mark.parametrize(("strategy", "kind"), [("xla", PoisonedNorm), ("fsdp", Unusual)])
def test_the_device_drops_the_updates_that_the_host_would(strategy, kind):
    ((weights, metrics, messages),) = run_ranks(dropped_on_the_device, 1, strategy, kind)
    by_host = trainer(gradient_clip_val=0.5, callbacks=GradientNormMonitor())
    with recorded_warnings() as expected:
        by_host.fit(kind(), rows(40))
    assert_close(weights, by_host.full_state_dict())
    assert metrics == pytest.approx(by_host.callback_metrics, rel=1e-5)
    assert (messages, len(messages)) == (expected, 1)


def xlas_sharding_state():
    import torch_xla
    from torch_xla.distributed import spmd

    from abreast._compat import xla

    assert not xla.is_spmd_choice_final()
    torch_xla.runtime.use_spmd()
    tensor = torch.ones(4).to(torch_xla.device())
    assert xla.is_spmd_choice_final() and not xla.is_sharded(tensor)
    spmd.mark_sharding(tensor, spmd.Mesh([0, 1], (2,), ("data",)), ("data",))
    assert xla.is_sharded(tensor)


def test_contract_of_the_sharding_state():
    run_ranks(xlas_sharding_state, 1)


def xlas_adam_and_random_state():
    import torch_xla

    from abreast._compat import xla

    device, expected = torch_xla.device(), nn.Parameter(torch.linspace(1, 2, 4))
    weight = expected.detach().to(device)
    view, state = weight[:2], [[torch.zeros(shape, device=device)] for shape in ((), 4, 4, 0)]
    expected.grad, options = torch.linspace(-1, 1, 4), {"lr": 0.1, "weight_decay": 0.5, "eps": 1e-8, "maximize": False}
    torch.optim.AdamW([expected], betas=(0.8, 0.9), **options).step()
    for found_inf in 1.0, 0.0:
        arguments = torch.tensor(found_inf).to(device), state[0], [weight], [expected.grad.to(device)], *state[1:]
        xla.adam_step(*arguments, amsgrad=False, beta1=0.8, beta2=0.9, use_adamw=True, **options)
        xla.commit_update(weight)
    assert state[0][0].item() == 1
    assert_close(view.cpu(), expected.detach()[:2])
    torch.xla = xla.DEVICE_MODULE
    ones = torch.ones(64, device=device, requires_grad=True)
    dropped = checkpoint(lambda values: nn.functional.dropout(values) * values, ones, use_reentrant=False)
    dropped.sum().backward()
    assert_close(ones.grad.cpu(), 2 * dropped.detach().cpu())


def test_contract_of_the_fused_adam_and_of_checkpointings_device_module():
    run_ranks(xlas_adam_and_random_state, 1)


def across_batch_on_xla():
    return [fitted(kind, "xla", accelerator="xla", devices=2) for kind in (Contrastive, Centred)]


def test_across_batch_matches_one_big_batch_and_exact_is_refused():
    assert_close(
        run_ranks(across_batch_on_xla, 1, timeout=240)[0],
        [dict(one_pass_each(kind())) for kind in (Contrastive, Centred)],
    )
    assert "cannot be used with XLA" in run_ranks(partial(error_of, trainer, accelerator="xla", exact=True), 1)[0]
