"""What a hand-written loop does around its batches is the same after a resume."""

import random

import numpy as np
import pytest
import torch
from support import assert_close, rows
from torch.nn.functional import mse_loss

from abreast.testing import run_ranks
from test_session.test_own_loop import loss_of, network, session, sgd


def draw():
    return torch.rand(()).item() + np.random.rand() + random.random()


def drawing_between_epochs(folder, stop=None):
    """`stop` is a step and whether the save comes after the epoch's own work."""
    with session(default_root_dir=folder) as run:
        model = run.setup_model(network())
        optimizer, batches = run.setup_optimizer(sgd(model)), run.setup_loader(rows(24))
        run.resume()
        for _ in range(run.epoch, 3):
            scale = draw()
            for batch in batches:
                run.forward_backward(batch, lambda micro, scale=scale: mse_loss(model(scale * micro[0]), micro[1]))
                run.optimizer_step(optimizer)
                if stop == (run.step, False):
                    return run.save()
            model.head.bias.data += draw()
            run.save()
            if stop == (run.step, True):
                return None
        return run.full_state_dict()


@pytest.mark.parametrize("stop", [(1, False), (2, False), (2, True), (3, False), (4, False), (4, True)])
def test_draws_before_and_after_an_epoch(tmp_path, stop):
    drawing_between_epochs(tmp_path / "resumed", stop)
    assert_close(drawing_between_epochs(tmp_path / "resumed"), drawing_between_epochs(tmp_path / "unbroken"), 0)


class Teacher:
    def __init__(self, model):
        self.weights = {name: weight.clone() for name, weight in model.state_dict().items()}

    def state_dict(self):
        return self.weights

    def load_state_dict(self, state):
        self.weights = state


def averaging(folder, steps, strategy):
    with session(default_root_dir=folder, strategy=strategy) as run:
        # Under FSDP, rank 0's shard of the head is all of it.
        model = run.setup_model(network(outputs=1))
        optimizer, batches = run.setup_optimizer(sgd(model)), run.setup_loader(rows(24))
        run.track(teacher=(teacher := Teacher(model)))
        run.resume()
        for batch in batches.until(step=steps):
            run.forward_backward(batch, lambda micro: loss_of(model)((micro[0], micro[1][:, :1])))
            run.optimizer_step(optimizer)
            for name, weight in model.state_dict().items():
                teacher.weights[name].lerp_(weight, 0.3)
        run.save()
        model.load_state_dict(teacher.weights)
        return run.full_state_dict()


def averaging_in_two_runs(folder):
    averaging(folder, 2, "fsdp")
    return averaging(folder, 4, "fsdp")


def test_a_tracked_average_of_sharded_weights(tmp_path):
    assert_close(run_ranks(averaging_in_two_runs, 2, tmp_path / "two")[0], averaging(tmp_path / "one", 4, "single"))
