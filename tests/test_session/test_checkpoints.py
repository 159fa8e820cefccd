"""The format, and safe writing and reading."""

import collections
import hashlib
import json
import math
import os
import pickle
import resource
import shutil
import signal
import threading
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from resuming import Rich, attempt, checkpoint_at, steps_saved
from safetensors.torch import load_file
from support import ROOT, Linear, assert_close, error_of, recorded_warnings, rows, trainer

from abreast.callbacks import Callback, ModelCheckpoint
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format import tensor_file, tree
from abreast.checkpoint.shards import LocalShards
from abreast.cli import main
from abreast.testing import run_ranks

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
EVERY_STEP = {"every_n_train_steps": 1}


@quick
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_flat_run_is_cut_into_boxes_that_cover_it_exactly(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    run = whole.view(-1)[start : data.draw(st.integers(start, whole.numel()))]
    shards = LocalShards.flat(shape, start, run).shards
    assert sum(box.values.numel() for box in shards) == len(run)
    assert len(shards) <= max(1, 2 * len(shape) - 1)
    for offsets, values in shards:
        assert torch.equal(whole[tuple(slice(o, o + n) for o, n in zip(offsets, values.shape, strict=True))], values)


keys = st.none() | st.booleans() | st.integers() | st.text() | st.just("$") | st.binary() | st.floats(allow_nan=False)
values = st.recursive(
    keys,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(keys | st.tuples(keys), inner)
        | st.sets(keys)
        | st.dictionaries(keys, inner).map(lambda items: collections.defaultdict(list, items))
        | st.lists(inner).map(collections.deque)
        | st.lists(keys).map(collections.Counter)
    ),
    max_leaves=8,
)


@quick
@given(values)
def test_state_comes_back_from_json_as_it_was(value):
    back = tree.decode(json.loads(json.dumps(tree.Encoder().encode(value, "state"), allow_nan=False)), {})
    assert (back, type(back)) == (value, type(value))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Steps 2 and 5 of a run under FSDP on 2 ranks, and the weights at step 5."""
    root = tmp_path_factory.mktemp("saved")
    run_ranks(attempt, 2, root, "fsdp", 2)
    return root, run_ranks(up_to_step_5, 2, root)[0][0]


def up_to_step_5(root):
    return attempt(root, "fsdp", max_steps=5, callbacks=[ModelCheckpoint(every_n_train_steps=5)])


@pytest.fixture
def root(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "root")


def test_each_rank_writes_its_shard_in_files_that_safetensors_and_torch_read(saved):
    folder, weights = checkpoint_at(saved[0], 5), saved[1]
    manifest = json.loads((folder / "manifest.json").read_text())
    assert sorted(path.name for path in folder.iterdir()) == sorted(["manifest.json", *manifest["files"]])
    for name, entry in manifest["files"].items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == entry["sha256"]
    key = "model/net.blocks.0.up.weight"
    halves = [load_file(folder / f"shard-0000{rank}-0.safetensors")[key] for rank in range(2)]
    assert_close(halves, list(weights["net.blocks.0.up.weight"].chunk(2)), 0)
    assert manifest["model"]["experts.1.bias"] == manifest["model"]["net.head.bias"]
    assert set(manifest["optimizers"][0]["state"]["net.entry.weight"]) == {"step", "exp_avg", "exp_avg_sq"}
    through_torch = {key: torch.zeros(16, 8)}
    with recorded_warnings():
        dcp.load(through_torch, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert_close(through_torch[key], weights["net.blocks.0.up.weight"], 0)


def test_the_version_1_fixture_resumes(tmp_path):
    """Written by `attempt(root, "fsdp", stop=6)` on 2 ranks. It must open in every later release."""
    resumed = attempt(tmp_path / "a", ckpt_path=ROOT / "tests/fixtures/checkpoint-v1")
    assert resumed[2][0] == (1, 6)
    expected = json.loads((ROOT / "tests/fixtures/checkpoint-v1.json").read_text())
    assert_close(resumed[0]["net.head.weight"], torch.tensor(expected["net.head.weight"]))
    assert resumed[1] == pytest.approx(expected["metrics"], abs=1e-5)


def test_loading_unpickles_nothing(root, monkeypatch):
    for owner, name in (pickle, "loads"), (pickle, "load"), (pickle, "Unpickler"), (torch, "load"):
        monkeypatch.setattr(owner, name, None)
    assert attempt(root)[2][0] == (1, 3)


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


SHARD = "shard-00001-0.safetensors"
DAMAGE = {
    "flipped": (SHARD, lambda path: flip(path, -5), "is altered"),
    "truncated": (SHARD, lambda path: os.truncate(path, 200), "is truncated"),
    "missing": (SHARD, os.remove, "is missing"),
    "no manifest": ("manifest.json", os.remove, "is missing"),
    "cut manifest": ("manifest.json", lambda path: os.truncate(path, 200), "is cut short"),
    "edited manifest": (
        "manifest.json",
        lambda p: p.write_text(p.read_text().replace('"seed": 0', '"seed": 1')),
        "is altered",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_only_last_falls_back(root, kind, capsys):
    name, spoil, words = DAMAGE[kind]
    spoil((newest := checkpoint_at(root, 5)) / name)
    named = f"{newest}/{name} {words}"
    assert named in error_of(attempt, root, ckpt_path=newest)
    with pytest.raises(SystemExit, match="1"):
        main(["inspect", str(newest)])
    assert named in capsys.readouterr().out
    copy = shutil.copytree(root, root.parent / "copy")
    with recorded_warnings() as messages:
        weights, _, seen = attempt(root)
    assert seen[0] == (0, 6)
    assert [named in message for message in messages] == [True]
    assert_close(weights, attempt(root.parent / "whole")[0])
    spoil(checkpoint_at(copy, 2) / name)
    assert "Every checkpoint of" in error_of(attempt, copy)


def test_a_manifest_that_an_editor_has_saved_again_is_intact(root):
    path = checkpoint_at(root, 5) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    (path.parent / ".DS_Store").touch()
    assert attempt(root, ckpt_path=path)[2][0] == (1, 3)


def test_a_newer_format_is_refused_and_not_passed_over(root):
    path = checkpoint_at(root, 5) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3}))
    assert "format version 3, and this release of Abreast reads up to 2. Upgrade" in error_of(attempt, root)


def test_an_unfinished_checkpoint_does_not_count_and_is_cleared_away(root):
    (checkpoint_at(root, 5) / "UNFINISHED").touch()
    assert "was never finished" in error_of(attempt, root, ckpt_path=checkpoint_at(root, 5))
    with recorded_warnings() as messages:
        assert attempt(root, max_steps=3)[2][0] == (0, 6)
    assert (messages, steps_saved(root)) == ([], [2, 3])


def test_what_is_no_checkpoint(tmp_path):
    (tmp_path / "file.ckpt").write_bytes(b"PK")
    assert "does not exist" in error_of(attempt, tmp_path, ckpt_path="nowhere")
    assert "is a file" in error_of(attempt, tmp_path, ckpt_path="file.ckpt")
    assert "No checkpoint has been written" in error_of(trainer().test, Linear(), rows(4), ckpt_path="last")
    assert "No checkpoint has been written" in error_of(attempt, tmp_path, ckpt_path="best")


def test_last_starts_afresh_saying_so_and_refuses_to_choose_among_runs(tmp_path, capsys, monkeypatch):
    attempt(tmp_path, max_steps=2)
    assert "starts afresh" in capsys.readouterr().err
    before = (checkpoint_at(tmp_path, 2) / "manifest.json").read_bytes()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    attempt(tmp_path, max_steps=3, ckpt_path=None)
    assert (checkpoint_at(tmp_path, 2) / "manifest.json").read_bytes() == before
    assert attempt(tmp_path, max_steps=4)[2] == [(0, 9)]
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    message = error_of(attempt, tmp_path)
    assert "run-001 (up to step-00000002)" in message
    assert "run-002 (up to step-00000004)" in message
    assert attempt(tmp_path, ckpt_path=tmp_path / "runs/run-001")[2][0] == (0, 6)


def test_resuming_from_an_older_checkpoint_branches_off(root):
    attempt(root, ckpt_path=checkpoint_at(root, 2))
    assert steps_saved(root) == [2, 5, 8, 12]
    assert checkpoint_at(root, 12).parent.parent.name == "run-002"


def test_two_live_jobs_cannot_share_a_run(root):
    class Intruder(Callback):
        def on_train_start(self, trainer, module):
            self.message = run_ranks(error_of, 1, attempt, root)[0]

    attempt(root, callbacks=[intruder := Intruder()])
    assert f"Another job (process {os.getpid()} on " in intruder.message
    assert attempt(root)[2] == []


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (None, [8, 12]),
        ({"every_n_train_steps": 3, "save_top_k": -1}, [3, 6, 9, 12]),
        ({"every_n_train_steps": 5, "save_top_k": 1}, [12]),
        ({"every_n_epochs": 2, "save_top_k": -1}, [8, 12]),
        ({"train_time_interval": timedelta(microseconds=1), "save_top_k": 4}, [9, 10, 11, 12]),
        ({"train_time_interval": 3600}, [12]),
    ],
)
def test_what_is_saved_and_kept(tmp_path, policy, kept):
    attempt(tmp_path, callbacks=[] if policy is None else [ModelCheckpoint(**policy)])
    assert steps_saved(tmp_path) == kept


class Scored(Linear):
    def validation_step(self, batch, batch_idx):
        self.log("score", [5, 2, math.nan, 1, 4, 3][self.current_epoch])


@pytest.mark.parametrize(("mode", "top", "kept", "best"), [("min", 2, [2, 4, 6], 4), ("max", None, [1, 6], 1)])
def test_the_best_are_kept_across_a_resume_and_can_be_loaded(tmp_path, mode, top, kept, best):
    for epochs in 4, 6:
        policy = ModelCheckpoint(monitor="score", mode=mode, save_top_k=top, every_n_train_steps=epochs)
        job = trainer(default_root_dir=tmp_path, max_epochs=epochs, callbacks=policy)
        job.fit(model := Scored(), rows(4), rows(4), ckpt_path="last")
    assert steps_saved(tmp_path) == kept
    assert (policy.best_model_path, policy.best_model_score) == (str(checkpoint_at(tmp_path, best)), {4: 1, 1: 5}[best])
    trainer(max_epochs=best).fit(expected := Scored(), rows(4))
    for each in job, trainer(default_root_dir=tmp_path):
        outputs = each.predict(model, rows(4), ckpt_path="best")
        assert_close(outputs, trainer().predict(expected, rows(4)), 0)


def test_checkpoints_that_were_all_to_be_kept_outlast_other_callbacks(tmp_path):
    attempt(tmp_path, max_epochs=2, callbacks=[ModelCheckpoint(save_top_k=-1)])
    attempt(tmp_path, max_epochs=5)
    assert steps_saved(tmp_path) == [4, 8, 16, 20]


def test_nan_in_a_buffer_counts_as_not_finite_and_a_frozen_mask_does_not(tmp_path):
    class Masked(Linear):
        def build(self):
            self.mask = torch.nn.Parameter(torch.tensor([-math.inf]), requires_grad=False)
            self.register_buffer("variance", torch.ones(1))
            return super().build()

        def on_train_epoch_start(self):
            self.variance *= math.nan if self.current_epoch == 2 else 1

    with recorded_warnings():
        attempt(tmp_path, kind=Masked, max_epochs=5)
    assert steps_saved(tmp_path) == [4, 8, 20]


def test_a_value_that_would_come_back_as_another_type_is_refused():
    assert not any(
        map(tree.storable, [collections.namedtuple("Pair", "a b")(1, 2), collections.defaultdict(lambda: 1)])
    )


def test_mistakes_in_the_policy(tmp_path):
    assert "never logged" in error_of(attempt, tmp_path, callbacks=[ModelCheckpoint(monitor="val_los")])
    assert "contradicts the ModelCheckpoint" in error_of(trainer, callbacks=ModelCheckpoint())
    assert "enable_checkpointing=False" in error_of(ModelCheckpoint, save_top_k=0)
    attempt(tmp_path / "plain")
    assert "none is the best" in error_of(attempt, tmp_path / "plain", ckpt_path="best")


def test_non_finite_weights_never_displace_a_good_checkpoint(tmp_path):
    class Poison(Callback):
        def on_update_end(self, trainer, module):
            if trainer.global_step == 3:
                trainer.save_checkpoint("by hand")
            if trainer.global_step == 4:
                module.experts[3].weight.data[0, 0] = math.inf
                self.message = error_of(trainer.save_checkpoint, "by hand")

    with recorded_warnings() as messages:
        attempt(tmp_path, max_steps=6, callbacks=[poison := Poison(), ModelCheckpoint(**EVERY_STEP, save_top_k=1)])
        assert steps_saved(tmp_path) == [3, 6]
        assert attempt(tmp_path)[2][0] == attempt(tmp_path / "b", ckpt_path="by hand")[2][0] == (0, 9)
    assert "not finite" in poison.message
    assert "non-finite weights" in messages[-1]


def test_training_goes_on_during_a_write_and_old_checkpoints_go_only_once_it_is_on_disk(tmp_path, monkeypatch):
    fsync, later_step, synced = os.fsync, threading.Event(), []

    def slow_disk(handle):
        path = os.readlink(f"/proc/self/fd/{handle}")
        if "step-00000004/shard" in path:
            assert later_step.wait(30)
        fsync(handle)
        if "step-00000004" in path:
            synced.append((os.path.basename(path), 2 in steps_saved(tmp_path)))

    class Watch(Callback):
        def on_update_end(self, trainer, module):
            if trainer.global_step == 4:
                self.weights = trainer.full_state_dict()
            if trainer.global_step == 5:
                later_step.set()
                trainer.current_session.checkpoints.wait()
                self.synced = list(synced)
                shutil.copytree(checkpoint_at(tmp_path, 4), "kept")

    monkeypatch.setattr(os, "fsync", slow_disk)
    attempt(tmp_path, max_steps=5, callbacks=[watch := Watch(), ModelCheckpoint(every_n_train_steps=2, save_top_k=1)])
    files = [name for name, _ in watch.synced if name != "step-00000004"]
    assert files == ["UNFINISHED", "shard-00000-0.safetensors", ".manifest.json.partial"]
    assert watch.synced[-1][0] == "step-00000004"
    assert all(old_one_is_there for _, old_one_is_there in watch.synced)
    trainer().validate(model := Rich(), rows(4), ckpt_path="kept")
    assert_close(model.state_dict(), watch.weights, 0)


def full_disk(root):
    class Fill(Callback):
        def on_update_end(self, trainer, module):
            if trainer.global_step == 5 and trainer.global_rank == 1:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                write = Folder.write

                def write_part(folder, name, parts, **options):
                    resource.setrlimit(resource.RLIMIT_FSIZE, (100 if "06" in folder.name else -1, -1))
                    try:
                        write(folder, name, parts, **options)
                    finally:
                        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))

                Folder.write = write_part

    policy = ModelCheckpoint(every_n_train_steps=2, save_top_k=1)
    return error_of(attempt, root, "ddp", callbacks=[Fill(), policy])


def test_a_failed_write_on_one_rank_is_reported_on_all_and_harms_no_earlier_checkpoint(tmp_path):
    first, second = run_ranks(full_disk, 2, tmp_path)
    assert first == second
    assert "step-00000006 could not be written: rank 1: File too large" in first
    assert steps_saved(tmp_path) == [4]
    assert_close(attempt(tmp_path)[0], attempt(tmp_path / "whole")[0])


def unwritable(root):
    model = Linear()
    return error_of(trainer(default_root_dir=root).fit, model, rows(8), ckpt_path="last"), model.seen


def test_a_folder_that_cannot_be_written_is_found_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    for root in tmp_path / "file" / "below", "/proc/abreast":
        for message, seen in run_ranks(unwritable, 2, root):
            assert str(root) in message
            assert seen == []


def on_a_disk_of_its_own():
    # One path leads each rank to another folder, as /tmp does on two nodes.
    os.mkdir(disk := str(torch.distributed.get_rank()))
    os.chdir(disk)
    return unwritable("/proc/self/cwd/root")


def test_a_folder_that_the_ranks_do_not_share_is_found_before_the_first_step():
    for message, seen in run_ranks(on_a_disk_of_its_own, 2):
        assert "Rank 0 cannot see what rank 1 writes" in message
        assert "default_root_dir that all ranks share" in message
        assert seen == []


def test_state_that_would_need_a_pickle_is_named_and_the_rest_is_saved(tmp_path):
    class Careless(Rich):
        def on_save_checkpoint(self, checkpoint):
            super().on_save_checkpoint(checkpoint)
            checkpoint["tools"] = {"rng": np.random.default_rng()}

    assert "cannot hold user/tools/rng, a Generator" in error_of(attempt, tmp_path, kind=Careless)
    assert attempt(tmp_path)[2][0] == (1, 0)


def test_save_checkpoint_after_a_call(tmp_path):
    job, model = trainer(max_steps=2), Linear()
    assert "no model yet" in error_of(job.save_checkpoint, "a")
    job.validate(model, rows(4))
    job.save_checkpoint("a")
    assert "holds weights alone" in error_of(trainer().fit, Linear(), rows(20), ckpt_path="a")
    job.fit(model, rows(20))
    job.test(model, rows(4))
    job.save_checkpoint("a")
    assert sorted(os.listdir("a")) == ["manifest.json", "shard-00000-0-v2.safetensors"]
    trainer().fit(resumed := Linear(), rows(20), ckpt_path="a")
    trainer().fit(whole := Linear(), rows(20))
    assert_close(resumed.state_dict(), whole.state_dict(), 0)
    assert "holds other files" in error_of(job.save_checkpoint, tmp_path)


def test_save_checkpoint_is_refused_where_not_all_ranks_come():
    class Early(Linear):
        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint("a")

    assert "on_update_end" in error_of(trainer().fit, Early(), rows(4))


def test_a_call_leaves_no_thread_behind(tmp_path):
    before = set(threading.enumerate())
    attempt(tmp_path)
    assert set(threading.enumerate()) <= before


def test_inspect(saved, capsys):
    main(["inspect", str(saved[0] / "runs/run-001"), "--tensors"])
    output = capsys.readouterr().out
    assert output.count("intact: every checksum matches") == 2
    for words in (
        "step 5, epoch 1 after 1 of its steps",
        "fsdp on 2 rank(s)",
        "AdamW",
        "net.head.weight  float32 (2, 8)",
    ):
        assert words in output


def test_export_gives_plain_safetensors_a_slab_at_a_time(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tensor_file, "SLAB_BYTES", 100)
    sizes, empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda shape, **kw: sizes.append(math.prod(shape)) or empty(shape, **kw))
    main(["export", str(saved[0]), "out"])
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    assert max(sizes) * 4 <= 100
    assert_close(load_file("out/model.safetensors"), saved[1], 0)
    main(["export", str(checkpoint_at(saved[0], 5)), "net.safetensors", "--prefix", "net"])
    Rich().net.load_state_dict(load_file("net.safetensors"))
    for arguments, words in (["out"], "pass --force"), (["x", "--prefix", "nett"], "Did you mean 'net'?"):
        with pytest.raises(SystemExit, match="1"):
            main(["export", str(saved[0]), *arguments])
        assert words in capsys.readouterr().err
