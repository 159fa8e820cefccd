"""What programs and checkpoints of the released version rely on: names, seeds and the manifest's keys."""

import importlib
import inspect
import json

import pytest
import torch
from released_api import arguments_of
from support import ROOT, Linear, rows, trainer

from abreast.callbacks import Callback, EarlyStopping
from abreast.utils.randomness import Seeds

RELEASED = json.loads((ROOT / "tests/fixtures/released-api.json").read_text(encoding="utf-8"))
# The checkpoint manager's own calls to its policy, which no document named.
WITHDRAWN = {"to_keep"}


def breaks(then, function):
    """How a call that fitted the released arguments may fail, or mean something else, now."""
    now = [argument.split(" ", 2) for argument in arguments_of(function)]
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
    released = [argument.split(" ", 2) for argument in then]
    for place, (name, kind, default) in enumerate(released):
        if name not in by_name:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and not kind.startswith("VAR") and by_name[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default not in ("required", by_name[name][2]):
            yield f"the default of {name} has changed"
    known = {name for name, *_ in released}
    for name, kind, default in now:
        if name not in known and default == "required" and not kind.startswith("VAR"):
            yield f"{name} is new and required"


def test_every_released_name_keeps_its_import_paths_and_arguments():
    problems = []
    for path, entry in RELEASED.items():
        module, name = path.split(":")
        value = getattr(importlib.import_module(module), name)
        if entry is None:
            continue
        assert getattr(importlib.import_module(entry["module"]), entry["name"]) is value, path
        problems += [f"{path}: {each}" for each in breaks(entry["arguments"], value)]
        for member, arguments in entry.get("members", {}).items():
            if (found := inspect.getattr_static(value, member, path)) is path:
                problems += [] if member in WITHDRAWN else [f"{path}.{member} is gone"]
            elif arguments is not None:
                problems += [f"{path}.{member}: {each}" for each in breaks(arguments, found)]
    assert problems == []


@pytest.mark.parametrize(
    ("scope", "purpose", "place", "value"),
    [
        ("training/0", "step", (1, 2, 0), 4952313948603430265),
        ("training/0", "load", (1, 2, 0), 736724526931063547),
        ("training/0", "order", (1,), 1568371447136482321),
        ("validation/1", "step", (0, 3, 1), 24711592430802674),
        ("hooks", "on_update_end", (0, 5), 8740431292305664260),
        ("call", "configure_model", (), 1051755104799301119),
    ],
)
def test_a_seed_is_the_released_hash_of_its_place(scope, purpose, place, value):
    assert Seeds(7, scope).value(purpose, *place) == value


def test_each_part_of_a_job_runs_under_its_released_seed():
    seen = {}

    def note(name):
        seen.setdefault(name, torch.initial_seed())

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, row):
            note("load")
            seen.setdefault("order", []).append(row)
            return rows(8).dataset[row]

    class Noisy(torch.optim.RMSprop):
        def step(self):
            note("optimizer")

    class Task(Linear):
        def setup(self, stage):
            note("setup")

        def configure_model(self):
            note("configure_model")

        def configure_optimizers(self):
            note("configure_optimizers")
            return Noisy(self.parameters())

        def val_dataloader(self):
            note("data")
            return rows(4)

        def loss(self, batch):
            note("step" if self.training else "validation step")
            return super().loss(batch)

        def predict_step(self, batch, batch_idx):
            note("prediction step")

    class Hooks(Callback):
        def on_train_epoch_start(self, trainer, module):
            note("on_train_epoch_start")

        def on_update_end(self, trainer, module):
            note("on_update_end")

    job = trainer(seed=7, callbacks=Hooks())
    job.fit(Task(), torch.utils.data.DataLoader(Data(), 4, shuffle=True))
    job.predict(Task(), rows(4))
    assert seen == {
        "setup": 4245623574600288724,
        "data": 5008340441023663710,
        "configure_model": 1051755104799301119,
        "configure_optimizers": 6515752066860451151,
        "on_train_epoch_start": 1036482922388853471,
        "load": 7516331856812699447,
        "order": [3, 2, 7, 5, 4, 0, 1, 6],
        "step": 2693374354180239200,
        "optimizer": 1889728630600280503,
        "on_update_end": 7832982089996814688,
        "validation step": 4957855562074847218,
        "prediction step": 7206175330855006855,
    }


def key_paths(node, depth, prefix=""):
    items = node.items() if isinstance(node, dict) and "$" not in node else []
    paths = {f"{prefix}{key}" for key, _ in items}
    return paths.union(*(key_paths(item, depth - 1, f"{prefix}{key}/") for key, item in items if depth > 1))


def test_a_manifest_has_exactly_these_keys(tmp_path):
    class Scheduled(Linear):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    job = trainer(max_steps=3, callbacks=EarlyStopping("val_loss"), log_every_n_steps=2)
    job.fit(Scheduled(), rows(16), rows(4))
    job.save_checkpoint("saved")
    manifest = json.loads((tmp_path / "saved/manifest.json").read_text(encoding="utf-8"))
    found = {
        "manifest": key_paths(manifest, 1),
        **{name: key_paths(manifest[name], 1) for name in ("settings", "engine", "loop", "user", "switches")},
        "callbacks": key_paths(manifest["callbacks"], 2),
        "optimizer": key_paths(manifest["optimizers"][0], 1),
        "scheduler": key_paths(manifest["schedulers"][0], 1),
        "rank": key_paths(manifest["ranks"][0], 2),
    }
    assert {name: " ".join(sorted(keys)) for name, keys in found.items()} == {
        "manifest": "callbacks created datamodule engine epoch files finite format kept_for left_out loop "
        "metrics model module optimizers ranks schedulers settings sha256 step switches tensors "
        "torch user version",
        "settings": "accelerator accumulate_grad_batches activation_checkpointing batch_size "
        "check_val_every_n_epoch compile data_size global_batch_size gradient_clip_val hang_timeout"
        " limit_predict_batches limit_test_batches limit_train_batches limit_val_batches "
        "log_every_n_steps max_epochs max_non_finite_steps max_steps micro_batches_per_step "
        "num_sanity_val_steps precision seed strategy total_steps update_size val_check_interval "
        "val_interval_within_epoch world_size",
        "engine": "good_steps loss_scale overflows weight_unit",
        "loop": "dropped epoch_closed in_epoch paused_at reported_at tallies times_noted times_seen validated_at",
        "user": "epoch global_step",
        "switches": "requires_grad training",
        "callbacks": "EarlyStopping(val_loss, min) EarlyStopping(val_loss, min)/best_score "
        "EarlyStopping(val_loss, min)/span EarlyStopping(val_loss, min)/wait_count",
        "optimizer": "attributes class groups lr outside state state_dict",
        "scheduler": "attributes class state",
        "rank": "buffers data data/batches data/cursors data/first_lengths data/limit data/order data/own "
        "data/replay data/rows data/samplers data/samples data/split data/updates data/workers "
        "data_rank generators loop loop/fed loop/hooks loop/objects loop/steps reports "
        "reshaped_buffers",
    }
    # Stored by position.
    assert manifest["loop"]["tallies"]["loss"]["items"][::2] == ["mean", 8.0]
    assert manifest["ranks"][0]["loop"]["steps"]["declared"]["loss"]["items"] == ["mean", None, None, False, None]
