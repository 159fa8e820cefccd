"""The same scripts on the real Lightning and on `abreast.lightning`."""

import inspect
import re

import lightning
import pytest
import torch
from lightning_scripts import SCRIPTS, classifier, fit, gan, language_model, package, staged, warmed_up
from support import ROOT, assert_close, error_of

import abreast.lightning as L
from abreast.cli import main
from abreast.lightning.arguments import REFUSED
from abreast.testing import run_ranks

BOTH = "lightning", "abreast.lightning"


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_same_weights_hooks_and_metrics(script):
    calls = [], []
    (theirs, their_model), (ours, our_model) = (fit(n, script, own) for n, own in zip(BOTH, calls, strict=True))
    assert calls[1] == calls[0]
    assert_close(our_model.state_dict(), their_model.state_dict(), 1e-6)
    assert ours.current_epoch == theirs.current_epoch
    # Lightning counts the step of each optimizer.
    assert ours.global_step * (2 if script is gan else 1) == theirs.global_step
    assert ours.callback_metrics.keys() == theirs.callback_metrics.keys()
    # A step's value is a mean since the last report here.
    names = [name for name in ours.callback_metrics if not name.endswith("_step")]
    assert_close(*({name: each.callback_metrics[name].float() for name in names} for each in (ours, theirs)), 1e-6)


def test_optimizer_step_is_told_the_same_places_and_the_monitor_keeps_the_same_rates():
    runs = [fit(name, warmed_up, accumulate_grad_batches=2) for name in BOTH]
    theirs, ours = ([model.told, *(c.lrs for c in job.callbacks if hasattr(c, "lrs"))] for job, model in runs)
    assert (ours, len(ours)) == (theirs, 2)


def test_validate_test_and_predict():
    results = []
    for name in BOTH:
        trainer, model = fit(name, classifier, calls := [])
        data = trainer.datamodule
        calls.clear()
        outputs = [getattr(trainer, call)(model, datamodule=data) for call in ("validate", "test", "predict")]
        results.append((calls, outputs))
    assert results[1][0] == results[0][0]
    torch.testing.assert_close(results[1][1], results[0][1], rtol=0, atol=1e-6)


def every(steps, folder):
    return lambda L: [L.callbacks.ModelCheckpoint(folder, every_n_train_steps=steps, save_top_k=-1)]


def resumed(script, path, strategy="auto", **options):
    return fit(BOTH[1], script, ckpt_path=path, strategy=strategy, **options)[0].full_state_dict()


@pytest.mark.parametrize(
    ("script", "steps", "file"),
    [
        (classifier, None, "epoch=0-step=6"),
        (classifier, 4, "epoch=1-step=8"),
        (language_model, 3, "epoch=1-step=6"),
        (gan, None, "epoch=1-step=16"),
        (staged, None, "epoch=1-step=8"),
    ],
)
def test_a_run_that_lightning_began_ends_as_it_would_have(tmp_path, script, steps, file):
    _, whole = fit(BOTH[0], script, callbacks=every(steps, tmp_path / "theirs"))
    assert_close(resumed(script, tmp_path / f"theirs/{file}.ckpt"), whole.state_dict(), 1e-6)


def resumed_on_ranks(path):
    return resumed(classifier, path, "fsdp", micro_batches_per_step=1)


def test_lightnings_checkpoint_resumes_into_shards(tmp_path):
    _, whole = fit(BOTH[0], classifier, callbacks=every(None, tmp_path))
    assert_close(run_ranks(resumed_on_ranks, 2, tmp_path / "epoch=0-step=6.ckpt")[0], whole.state_dict())


def test_load_from_checkpoint_and_test_read_lightnings_file():
    theirs, model = fit(BOTH[0], classifier)
    theirs.save_checkpoint("a.ckpt")
    _, fresh, data = classifier(package(BOTH[1]))
    loaded = type(fresh).load_from_checkpoint("a.ckpt", lr=0.5)
    assert loaded.hparams == {"width": 5, "lr": 0.5}
    assert_close(loaded.state_dict(), model.state_dict(), 0)
    (result,) = L.Trainer(logger=False).validate(fresh, ckpt_path="a.ckpt", **data)
    assert result["val_loss"] == pytest.approx(theirs.callback_metrics["val_loss"].item())


@pytest.mark.parametrize("script", [classifier, language_model])
def test_lightning_loads_and_resumes_our_checkpoints(tmp_path, script):
    _, whole = fit(BOTH[0], script)
    policy = L.callbacks.ModelCheckpoint(tmp_path / "ours", "{epoch}", save_top_k=-1)
    fit(BOTH[1], script, callbacks=lambda _: [policy])
    assert_close(type(whole).load_from_checkpoint(policy.best_model_path).state_dict(), whole.state_dict(), 1e-6)
    main(["export", "ours/epoch=0.ckpt", "exported.ckpt"])
    for name, path in (BOTH[0], "ours/epoch=0.ckpt"), (BOTH[0], "exported.ckpt"), (BOTH[1], "exported.ckpt"):
        assert_close(fit(name, script, ckpt_path=path)[1].state_dict(), whole.state_dict(), 1e-6)


def with_a_class(package):
    class Net(package.LightningModule):
        def __init__(self, activation=torch.nn.Tanh):
            super().__init__()
            self.save_hyperparameters()
            self.activation = activation()

    return Net


def test_a_class_among_lightnings_hyperparameters_is_kept():
    torch.save({"state_dict": {}, "hyper_parameters": with_a_class(lightning)(torch.nn.ReLU).hparams}, "a.ckpt")
    for trust in None, False:
        assert type(with_a_class(L).load_from_checkpoint("a.ckpt", weights_only=trust).activation) is torch.nn.ReLU


def test_checkpoints_get_the_same_names(tmp_path):
    found = []
    for name in BOTH:
        options = {"filename": "{epoch:02d}-{val_loss:.3f}", "monitor": "val_loss", "save_top_k": 2, "save_last": True}
        policy = package(name).callbacks.ModelCheckpoint(tmp_path / name, **options)
        fit(name, classifier, callbacks=lambda _, policy=policy: [policy])
        best = policy.best_model_path.rpartition("/")[2], round(policy.best_model_score.item(), 5)
        found.append((sorted(path.name for path in (tmp_path / name).glob("*.ckpt")), best))
    assert found[1] == found[0]


def test_every_argument_of_lightnings_trainer_is_taken_or_refused_and_is_in_the_manual():
    page = (ROOT / "docs/start/from-lightning.md").read_text(encoding="utf-8")
    theirs = inspect.signature(lightning.Trainer.__init__).parameters
    defaults = {name: parameter.default for name, parameter in list(theirs.items())[1:]}
    assert L.Trainer(**defaults).max_epochs == 1000
    assert {*defaults, *REFUSED} - set(re.findall(r"`(\w+)", page)) == set()


def test_an_installed_lightning_keeps_its_paths_and_its_objects_are_refused():
    assert lightning.Trainer is not L.Trainer
    assert "abreast.lightning.callbacks instead" in error_of(L.Trainer, callbacks=[lightning.pytorch.callbacks.Timer()])
