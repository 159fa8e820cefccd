"""A hand-written Session loop, against a plain loop in one process and against the Trainer."""

import copy
import json
import os
import random
import signal
import sys
from functools import partial

import pytest
import torch
import torchmetrics
from support import ROOT, assert_close, extended, recorded_warnings, rows, run, trainer
from torch import nn
from torch.nn.functional import kl_div, mse_loss, softplus
from torch.utils.data import DataLoader

import abreast
from abreast.strategies import PipelineStrategy, TensorParallelStrategy, is_sharded
from abreast.testing import run_ranks
from abreast.testing.data import Rows, Stream
from abreast.testing.tasks import Network


def session(**options):
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "seed": 0, "global_batch_size": 12}
    return abreast.Session(**{**quiet, "enable_checkpointing": "default_root_dir" in options, **options})


def network(seed=0, inputs=6, outputs=2, dropout=0.0):
    torch.manual_seed(seed)
    return Network(nn.Linear(inputs, 8), outputs, dropout)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)


def loss_of(model):
    return lambda micro: mse_loss(model(micro[0]), micro[1])


class Plain:
    """The same calls in plain PyTorch, with each global batch as one big batch."""

    def setup_model(self, model):
        return model if isinstance(model, nn.Module) else model()

    def setup_optimizer(self, optimizer):
        return optimizer

    def forward_backward(self, batch, function):
        function(batch).backward()

    def optimizer_step(self, *optimizers, max_norm=None):
        parameters = [p for optimizer in optimizers for p in optimizer.param_groups[0]["params"]]
        nn.utils.clip_grad_norm_(parameters, max_norm or torch.inf)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def full_state_dict(self, model):
        return model.state_dict()


def batches_of(run):
    return [*rows(29, 12)] * 2 if isinstance(run, Plain) else run.setup_loader(rows(29)).until(epoch=2)


def gan(run):
    generator = run.setup_model(lambda: network(0))
    of_generator = run.setup_optimizer(sgd(generator))
    critic = run.setup_model(network(1, inputs=2, outputs=1))
    of_critic = run.setup_optimizer(sgd(critic))
    for batch in batches_of(run):
        if isinstance(run, Plain):
            of_critic.zero_grad()
        run.forward_backward(batch, lambda micro: softplus(-critic(micro[1])).mean())
        run.forward_backward(batch, lambda micro: softplus(critic(generator(micro[0]).detach())).mean())
        run.optimizer_step(of_critic, max_norm=0.3)
        with torch.no_grad():
            for parameter in critic.parameters():
                parameter.clamp_(-0.3, 0.3)
        run.forward_backward(batch, lambda micro: softplus(-critic(generator(micro[0]))).mean())
        run.optimizer_step(of_generator)
    return [run.full_state_dict(generator), run.full_state_dict(critic)]


def policy_and_reference(run):
    policy = run.setup_model(lambda: network(0))
    reference = run.setup_model(lambda: network(1).requires_grad_(False).eval())
    optimizer = run.setup_optimizer(sgd(policy))

    def loss(micro):
        output, anchor = policy(micro[0]), reference(micro[0]).softmax(-1)
        return mse_loss(output, micro[1]) + kl_div(output.log_softmax(-1), anchor, reduction="batchmean")

    for batch in batches_of(run):
        run.forward_backward(batch, loss)
        run.optimizer_step(optimizer, max_norm=0.5)
    return [run.full_state_dict(policy), run.full_state_dict(reference)]


def two_optimizers_on_one_loss(run):
    model = network()
    # Built before the model is set up, as Accelerate's scripts do.
    of_blocks, of_rest = sgd(model.blocks), sgd(nn.ModuleList([model.entry, model.head]))
    run.setup_model(model), run.setup_optimizer(of_blocks), run.setup_optimizer(of_rest)
    for number, batch in enumerate(batches_of(run)):
        run.forward_backward(batch, loss_of(model))
        if number % 2:
            run.optimizer_step(of_blocks, of_rest, max_norm=0.2)
        else:
            run.optimizer_step(of_blocks, max_norm=0.1)
            run.optimizer_step(of_rest)
    return [run.full_state_dict(model)]


def centred_gradients(run):
    model = run.setup_model(network())
    optimizer = run.setup_optimizer(sgd(model))
    for batch in batches_of(run):
        run.forward_backward(batch, loss_of(model))
        for parameter in model.blocks.parameters():
            parameter.grad = parameter.grad - parameter.grad.mean()
        run.optimizer_step(optimizer, max_norm=0.5)
    return [run.full_state_dict(model)]


def accumulating_over_batches(run):
    model = run.setup_model(network())
    optimizer = run.setup_optimizer(sgd(model))
    for number, batch in enumerate(batches_of(run), start=1):
        run.forward_backward(batch, loss_of(model))
        if number % 2 == 0:
            run.optimizer_step(optimizer)
    assert isinstance(run, Plain) or run.step == 3
    return [run.full_state_dict(model)]


JOBS = [gan, policy_and_reference, two_optimizers_on_one_loss, accumulating_over_batches]


def run_jobs(strategy, jobs, **options):
    results = []
    for job in jobs:
        with session(strategy=strategy, **options) as run:
            results.append(job(run))
    return results


def check_jobs(strategy, ranks, jobs=JOBS, **options):
    limits = {"timeout": 200, "on_gpus": options.get("accelerator") == "cuda"}
    for job, weights in zip(
        jobs, run_ranks(partial(run_jobs, **options), ranks, strategy, jobs, **limits)[0], strict=True
    ):
        for found, expected in zip(weights, job(Plain()), strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ("single", 1),
        ("ddp", 2),
        ("fsdp", 2),
        extended("ddp_sharded", 2),
        extended("dp", 2),
        extended("hsdp", 4),
        extended(TensorParallelStrategy({"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}), 2, id="tensor"),
        extended(PipelineStrategy(["blocks.1"]), 2, id="pipeline"),
    ],
)
def test_several_models_and_optimizers_train_as_in_a_plain_loop(strategy, ranks):
    # A pipeline needs the loss to pass through all its stages.
    check_jobs(strategy, ranks, JOBS[1:] if isinstance(strategy, PipelineStrategy) else JOBS)


class Average:
    def __init__(self):
        self.value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def noisy_job(root, stop, strategy="auto", how="save", seed=0):
    """Dropout, shuffling, noise in the loader, and draws in the loop itself."""
    with session(strategy=strategy, default_root_dir=root, seed=seed, log_every_n_steps=4) as run:
        model = run.setup_model(lambda: network(dropout=0.2))
        optimizer = run.setup_optimizer(torch.optim.AdamW(model.parameters(), 0.01))
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        batches = run.setup_loader(DataLoader(Rows(41, noise=0.1), 4, shuffle=True))
        run.track(scheduler=scheduler, average=(average := Average()), model=model)
        run.resume("last")
        for batch in batches.until(step=10):
            if how == "break" and run.step == stop:
                break
            if how == "signal" and run.step + 1 == stop and run.global_rank == run.world_size - 1:
                os.kill(os.getpid(), signal.SIGTERM)
            scale = 1 + random.random()
            result = run.forward_backward(batch, lambda micro, scale=scale: scale * loss_of(model)(micro))
            run.optimizer_step(optimizer, max_norm=0.1 + torch.rand(()).item())
            scheduler.step()
            average.value = 0.9 * average.value + float(result.loss) + random.random()
            run.log("loss", result.loss)
            run.log("samples", result.weight, reduce_fx="sum")
            if how == "save" and run.step == stop:
                break
        if run.step == stop:
            run.save()
        metrics = run.metrics | run.evaluate(rows(19), loss_of(model))
    return run.full_state_dict(), {"average": average.value, "step": run.step, "epoch": run.epoch, **metrics}


def test_a_run_is_the_same_on_any_layout_and_through_resumes(tmp_path):
    unbroken = noisy_job(tmp_path / "unbroken", None)
    assert (unbroken[1]["step"], unbroken[1]["epoch"], unbroken[1]["samples"]) == (10, 2, 24)
    # With no seed of their own, the later parts take the checkpoint's.
    run_ranks(noisy_job, 2, tmp_path / "moved", 2, "fsdp")
    run_ranks(noisy_job, 3, tmp_path / "moved", 4, "ddp_sharded", "save", None)
    noisy_job(tmp_path / "moved", 7, "single", "break", None)
    first, second = run_ranks(noisy_job, 2, tmp_path / "moved", None, "ddp")
    assert_close(first[0], unbroken[0])
    assert first[1] == second[1] == pytest.approx(unbroken[1], abs=1e-5)


@pytest.mark.parametrize("how", ["save", "break"])
@pytest.mark.parametrize("stop", [1, 4, 5])
def test_a_resume_on_the_same_layout_has_the_same_bits(tmp_path, stop, how):
    noisy_job(tmp_path / "resumed", stop, how=how)
    resumed, unbroken = noisy_job(tmp_path / "resumed", None), noisy_job(tmp_path / "unbroken", None)
    assert_close(resumed[0], unbroken[0], 0)
    assert resumed[1] == unbroken[1]


def preempted(root):
    with pytest.raises(SystemExit) as leaving:
        noisy_job(root, 4, "fsdp", "signal")
    return leaving.value.code


def test_sigterm_on_one_rank_saves_at_the_next_batch_and_exits_with_143(tmp_path):
    assert run_ranks(preempted, 2, tmp_path / "job") == [143, 143]
    assert os.listdir(tmp_path / "job/runs/run-001/checkpoints") == ["step-00000004"]
    assert_close(noisy_job(tmp_path / "job", None)[0], noisy_job(tmp_path / "unbroken", None)[0])


def stream_job(root, stop):
    seen = []
    with session(default_root_dir=root) as run:
        model = run.setup_model(network())
        optimizer = run.setup_optimizer(sgd(model))
        batches = run.setup_loader(DataLoader(Stream(40), 4))
        run.resume()
        for _ in range(run.epoch, 2):
            for batch in batches:
                if run.step == stop:
                    run.save()
                    return seen
                run.forward_backward(batch, lambda micro: seen.extend(micro[2].tolist()) or loss_of(model)(micro))
                run.optimizer_step(optimizer)
    return seen


@pytest.mark.parametrize("stop", [0, 2, 4])
def test_a_batch_that_was_taken_and_not_trained_on_comes_again_after_a_resume(tmp_path, stop):
    assert stream_job(tmp_path, stop) + stream_job(tmp_path, None) == [*range(40)] * 2


def gpt_by_hand(root, stop, strategy):
    sys.path.append(str(ROOT / "examples"))
    import own_loop

    text = own_loop.Text()
    text.val = [next(iter(text.val))]
    return own_loop.train(text, 10, stop, strategy=strategy, default_root_dir=root, enable_progress_bar=False)


def gpt_by_trainer(root, stop):
    sys.path.append(str(ROOT / "examples"))
    import tiny_gpt

    class Stop(abreast.callbacks.Callback):
        def on_update_end(self, trainer, module):
            trainer.should_stop = trainer.global_step == stop

    text = tiny_gpt.Text()
    torch.manual_seed(0)
    job = trainer(max_steps=10, global_batch_size=24, gradient_clip_val=1.0, default_root_dir=root, callbacks=Stop())
    job.fit(tiny_gpt.GPT(len(text.alphabet)), text.train, ckpt_path="last")
    return job.full_state_dict()


def test_the_example_gpt_gets_the_trainers_weights_and_resumes_across_layouts_and_loops(tmp_path):
    expected = run_ranks(gpt_by_trainer, 1, tmp_path / "trainer", None)[0]
    assert_close(run_ranks(gpt_by_hand, 1, tmp_path / "single", None, "single")[0], expected, 0)
    for strategy in "ddp", "fsdp":
        assert_close(run_ranks(gpt_by_hand, 2, tmp_path / strategy, None, strategy)[0], expected)
    run_ranks(gpt_by_hand, 2, tmp_path / "moved", 3, "fsdp")
    run_ranks(gpt_by_trainer, 1, tmp_path / "moved", 5)
    run_ranks(gpt_by_hand, 2, tmp_path / "moved", 8, "ddp")
    assert_close(run_ranks(gpt_by_hand, 1, tmp_path / "moved", None, "single")[0], expected)


def logging_job(root):
    with session(default_root_dir=root, logger=True, log_every_n_steps=2, keep_checkpoints=2) as run:
        model = run.setup_model(network())
        optimizer = run.setup_optimizer(sgd(model))
        batches = run.setup_loader(DataLoader(Rows(48, poisoned=13), 4))
        run.track(rows=(counted := torchmetrics.SumMetric()))
        before = run.evaluate(rows(19), loss_of(model))

        def step(micro):
            counted.update(micro[2].sum())
            run.log("row_sum", counted)
            run.log("row", micro[2].float().mean())
            return loss_of(model)(micro)

        losses = []
        with recorded_warnings():
            for batch in batches:
                losses.append(float(run.forward_backward(batch, step).loss))
                run.optimizer_step(optimizer)
                run.log("loss", losses[-1])
                if run.is_global_zero:
                    run.log("only_here", run.step)
                run.save(wait=False)
    return before, losses, run.metrics


def test_metrics_are_global_and_leave_out_a_dropped_update(tmp_path):
    (before, losses, metrics), other = run_ranks(logging_job, 2, tmp_path)
    assert metrics == other[2]
    whole = next(iter(rows(19, 19)))
    assert before == pytest.approx({"val_loss": loss_of(network())(whole).item()})
    kept_rows = [*range(12), *range(24, 48)]
    expected = {"loss": (losses[0] + losses[2] + losses[3]) / 3, "row": sum(kept_rows) / 36, "only_here": 2.5}
    assert metrics == pytest.approx(expected | before | {"row_sum": sum(range(48))})
    lines = [json.loads(line) for line in (tmp_path / "runs/run-001/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [0, 2, 4, 4]
    assert sorted(os.listdir(tmp_path / "runs/run-001/checkpoints")) == ["step-00000003", "step-00000004"]


def built_sharded():
    with session(strategy="fsdp") as run:
        first = run.setup_model(lambda: Network(nn.Linear(6, 8), 2))
        second = run.setup_model(lambda: Network(nn.Linear(6, 8), 2), name="second")
        return is_sharded(first), is_sharded(second), run.full_state_dict()


def test_models_that_functions_build_get_the_weights_that_configure_model_would():
    class Both(abreast.Module):
        def configure_model(self):
            self.model_0, self.second = Network(nn.Linear(6, 8), 2), Network(nn.Linear(6, 8), 2)

        def predict_step(self, batch):
            pass

    trainer().predict(both := Both(), rows(4))
    first, second, weights = run_ranks(built_sharded, 2)[0]
    assert (first, second) == (True, True)
    assert_close(weights, both.state_dict(), 0)


def test_launch_runs_a_function_on_ranks_of_its_own_as_a_notebook_needs():
    def job(run, model):
        optimizer = run.setup_optimizer(sgd(run.setup_model(model)))
        for batch in run.setup_loader(rows(24)).until(epoch=1):
            run.forward_backward(batch, loss_of(model))
            run.optimizer_step(optimizer)
        return run.world_size, run.full_state_dict()

    with pytest.raises(abreast.ConfigurationError, match=r"Session\(\.\.\.\)\.launch\(function\)"), session(devices=2):
        pass
    on_two, model = session(devices=2), network()
    (ranks, weights), (_, expected) = on_two.launch(job, model), session().launch(job, copy.deepcopy(model))
    assert (ranks, on_two.step) == (2, 2)
    assert_close(weights, expected)


@pytest.mark.extended
def test_the_example_starts_its_own_ranks_and_goes_on_where_it_was(tmp_path):
    code, output = run(ROOT / "examples/own_loop.py", "--steps", 10, cwd=tmp_path)
    assert (code, output.count("ddp on 2 CPU processes"), output.count("Trained for 10 steps")) == (0, 1, 1), output
    code, output = run(ROOT / "examples/own_loop.py", "--steps", 15, "--strategy", "fsdp", cwd=tmp_path)
    assert (code, "resuming at step 10" in output, "Trained for 15 steps" in output) == (0, True, True), output


def test_a_gradient_may_be_replaced_under_fsdp():
    check_jobs("fsdp", 2, [centred_gradients])
