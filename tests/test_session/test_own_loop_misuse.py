"""Mistakes in a hand-written Session loop get a clear error, and never a hang or another result."""

import gc
import re
import time
import weakref

import pytest
import torch
import torchmetrics
from support import error_of, extended, recorded_warnings, rows
from torch import nn

import abreast
from abreast.testing import run_ranks
from test_session.test_own_loop import Average, loss_of, network, session, sgd


def set_up(run):
    model = run.setup_model(network())
    return model, run.setup_optimizer(sgd(model)), run.setup_loader(rows(48))


def step_with_no_backward(run, model, optimizer, batches):
    for _ in batches:
        run.optimizer_step(optimizer)


def two_steps_on_one_backward(run, model, optimizer, batches):
    for batch in batches:
        run.forward_backward(batch, loss_of(model))
        run.optimizer_step(optimizer), run.optimizer_step(optimizer)


def direct_step(run, model, optimizer, batches):
    for batch in batches:
        run.forward_backward(batch, loss_of(model))
        optimizer.step()


def own_backward(run, model, optimizer, batches):
    for batch in batches:
        loss_of(model)(next(iter(rows(4)))).backward()
        run.forward_backward(batch, loss_of(model))
        run.optimizer_step(optimizer)


def backward_in_the_function(run, model, optimizer, batches):
    def function(micro):
        model(micro[0]).square().mean().backward()
        return loss_of(model)(micro)

    run.forward_backward(next(iter(batches)), function)


def no_step_at_all(run, model, optimizer, batches):
    for _ in batches.until(step=3):
        pass


def loss_in_place_of_a_function(run, model, optimizer, batches):
    run.forward_backward(next(iter(batches)), torch.zeros(()))


def batch_of_the_plain_loader(run, model, optimizer, batches):
    run.forward_backward(next(iter(rows(4))), loss_of(model))


def unknown_optimizer(run, model, optimizer, batches):
    run.forward_backward(next(iter(batches)), loss_of(model))
    run.optimizer_step(sgd(model))


def save_before_the_step(run, model, optimizer, batches):
    run.forward_backward(next(iter(batches)), loss_of(model))
    run.save("saved")


def save_in_the_function(run, model, optimizer, batches):
    run.forward_backward(next(iter(batches)), lambda _: run.save("saved"))


def track_after_resume(run, model, optimizer, batches):
    run.resume("last")
    run.track(average=Average())


def track_a_number(run, *_):
    run.track(best=0.5)


def second_training_loader(run, *_):
    next(iter(run.setup_loader(rows(8))))


def loss_for_each_sample(run, model, optimizer, batches):
    run.forward_backward(next(iter(batches)), lambda micro: model(micro[0]).sum(1))


def shared_parameters(run, model, optimizer, batches):
    other = run.setup_optimizer(sgd(model.head))
    run.forward_backward(next(iter(batches)), loss_of(model))
    run.optimizer_step(optimizer), run.optimizer_step(other)


def closure_optimizer(run, model, *_):
    run.setup_optimizer(torch.optim.LBFGS(model.parameters()))


def model_set_up_twice(run, model, *_):
    run.setup_model(model)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (step_with_no_backward, "Call run.forward_backward(batch, function) first"),
        (two_steps_on_one_backward, "no backward pass since it last stepped"),
        (direct_step, "Call run.optimizer_step(optimizer) in its place"),
        (own_backward, "Return that loss from the function"),
        (backward_in_the_function, "leave backward to it"),
        (no_step_at_all, "would never reach step 3"),
        (loss_in_place_of_a_function, "A function of one micro-batch is needed here, not a Tensor"),
        (batch_of_the_plain_loader, "takes the batch that the loop is at"),
        (unknown_optimizer, "given to setup_optimizer"),
        (save_before_the_step, "save after optimizer_step"),
        (save_in_the_function, "Call it in the loop"),
        (track_after_resume, "track comes too late"),
        (track_a_number, "best is a float"),
        (second_training_loader, "trains on the first loader"),
        (loss_for_each_sample, "returned a tensor of shape (4,)"),
        (shared_parameters, "run.optimizer_step(first, second)"),
        (closure_optimizer, "Use the Trainer, with manual optimization"),
        (model_set_up_twice, "has been set up already"),
    ],
)
def test_a_mistake_is_named_with_its_way_out(mistake, advice):
    def job():
        with session() as run:
            mistake(run, *set_up(run))

    assert advice in error_of(job)


def test_a_session_needs_its_block_and_its_parts():
    assert "only in the Session's block" in error_of(session().setup_model, nn.Linear(1, 1))
    with session() as run:
        assert "needs setup_model" in error_of(run.evaluate, rows(4), print)
        run.setup_model(network())
        assert "needs setup_optimizer and setup_loader" in error_of(run.resume)
    assert "Make a new one" in error_of(run.__enter__)


def test_state_that_a_resume_would_lack_is_named(tmp_path):
    with recorded_warnings() as messages, session(default_root_dir=tmp_path) as run:
        torch.optim.lr_scheduler.StepLR(set_up(run)[1], 1)
        run.save()
    assert ["run.track(scheduler=scheduler)" in message for message in messages] == [True]

    def job():
        with session(default_root_dir=tmp_path) as run:
            set_up(run)
            run.track(average=Average())
            run.resume()

    assert "has no state for average" in error_of(job)


def test_a_backward_pass_for_the_input_alone_is_allowed():
    def function(micro):
        x = micro[0].requires_grad_()
        model(x).sum().backward(inputs=[x])
        return loss_of(model)((x.detach() + 0.1 * x.grad.sign(), micro[1]))

    with session() as run:
        model, _, batches = set_up(run)
        found = run.forward_backward(next(iter(batches)), function).loss.item()
    assert found == pytest.approx(function(next(iter(rows(48, 12)))).item())


def test_parameters_outside_the_optimizers_are_named_and_cannot_be_stepped():
    with recorded_warnings() as messages, session() as run:
        model = run.setup_model(network())
        run.setup_optimizer(sgd(model.blocks))
        run.forward_backward(next(iter(run.setup_loader(rows(48)))), loss_of(model))
        assert model.head.weight.grad is None
        assert "Pass it to setup_optimizer" in error_of(sgd(model.head).step)
    assert ["get no gradient: entry.weight" in message for message in messages] == [True]
    sgd(model.head).step()


def test_a_loop_after_a_break_says_that_it_continues_the_epoch():
    with recorded_warnings() as messages, session() as run:
        model, optimizer, batches = set_up(run)
        for _ in range(2):
            for batch in batches:
                run.forward_backward(batch, loss_of(model))
                run.optimizer_step(optimizer)
                break
    assert ["continues its epoch" in message for message in messages] == [True]


def one_process_habits(strategy):
    with recorded_warnings() as messages, session(strategy=strategy) as run:
        model, optimizer, batches = set_up(run)
        run.track(count=(count := torchmetrics.SumMetric()))
        run.forward_backward(next(iter(batches)), loss_of(model))
        norm = model.blocks[0].up.weight.grad.norm()
        errors = [error_of(norm.item), error_of(torch.save, {"model": model.state_dict()}, "weights.pt")]
        run.optimizer_step(optimizer)
        count.update(1.0)
    return errors, messages


def test_habits_that_would_see_one_shard_or_count_twice_are_named():
    (errors, messages), _ = run_ranks(one_process_habits, 2, "fsdp")
    assert "Call .full_tensor() on it first" in errors[0] and "Call run.full_state_dict() on all ranks" in errors[1]
    assert ["once for each rank" in message for message in messages] == [True]


def one_rank_only(strategy, call):
    def job():
        with session(strategy=strategy, default_root_dir=".") as run:
            model, optimizer, batches = set_up(run)
            calls = {"evaluate": lambda: run.evaluate(rows(8), loss_of(model))}
            for batch in batches:
                run.forward_backward(batch, loss_of(model))
                if call != "optimizer_step" or run.is_global_zero:
                    run.optimizer_step(optimizer)
                if call == "break" and run.is_global_zero:
                    break
                if call not in ("break", "optimizer_step") and run.step == 2 and run.is_global_zero:
                    calls.get(call, getattr(run, call))()

    return error_of(job)


@pytest.mark.parametrize(
    ("strategy", "call", "named"),
    [
        ("ddp", "save", "All ranks must call save together: at step 2, rank 0 calls it, but rank 1 has gone on to"),
        ("ddp", "optimizer_step", "The ranks have made different calls"),
        ("fsdp", "evaluate", "All ranks must call evaluate together"),
        extended("ddp", "full_state_dict", "All ranks must call full_state_dict together"),
        extended("ddp", "break", "All ranks must call the end of the `with` block together"),
        extended("fsdp", "optimizer_step", "All ranks must call optimizer_step together"),
    ],
)
def test_a_call_that_only_one_rank_makes_is_an_error_on_all(strategy, call, named):
    # The default hang_timeout is half an hour, so it is not the watchdog that ends these.
    assert [named in message for message in run_ranks(one_rank_only, 2, strategy, call, timeout=40)] == [True, True]


def test_the_watchdog_names_the_line_of_a_stuck_step():
    def job():
        with session(hang_timeout=0.5) as run:
            run.forward_backward(next(iter(set_up(run)[2])), stuck)

    def stuck(micro):
        time.sleep(1000)

    assert re.search(r"rank 0 has been in stuck \(test_own_loop_misuse.py:\d+\) for \d s at step 0", error_of(job))


def test_a_model_is_freed_with_its_session():
    gc.disable()
    try:
        with abreast.Session(accelerator="cpu", enable_progress_bar=False) as run:
            model, optimizer, batches = set_up(run)
            for batch in batches.until(step=2):
                run.forward_backward(batch, loss_of(model))
                run.optimizer_step(optimizer)
            run.save()
        weight = weakref.ref(model.head.weight)
        del run, model, optimizer, batches
        assert weight() is None
    finally:
        gc.enable()
