"""Seeded damage to a checkpoint's files, and folders that hold the user's own."""

import collections
import copy
import hashlib
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from resuming import Rich, attempt, checkpoint_at
from support import ROOT, Linear, error_of, recorded_warnings, rows, trainer

from abreast.callbacks import ModelCheckpoint, WeightAveraging
from abreast.checkpoint import lock, runs
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format import schema, tree
from abreast.checkpoint.format.manifest import DamagedError, weights_for_use
from abreast.checkpoint.reader import open_checkpoint
from abreast.cli import main
from abreast.distributed.local import LocalCommunicator

SHARD = "shard-00000-0.safetensors"
DEEP = b"[" * 100_000 + b"]" * 100_000
JUNK = [None, True, -1, 0, 7, 2**70, 1.5, "", "x", "../x", [], [[]], [2**40, 2**40], {}, {"$": "x"}, {"$": []}]
JUNK += [{"$": tag} for tag in schema.TAGS] + [{"$": "tensor", "key": "x"}, {"$": "set", "items": [[]]}]


class EveryKind(Rich):
    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        mappings = collections.OrderedDict(a=1), collections.defaultdict(list, {(1, b"a"): [Path("a")]}), {1: 2}
        arrays = np.arange(3), torch.eye(2).to_sparse(), torch.zeros(0, 3)
        checkpoint["kinds"] = [mappings, arrays, {1}, frozenset([2]), collections.deque([1], 3)]


def fit(root, **options):
    callbacks = [ModelCheckpoint(every_n_train_steps=5, monitor="loss", save_top_k=-1), WeightAveraging()]
    return attempt(root, kind=EveryKind, callbacks=callbacks, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    fit(root := tmp_path_factory.mktemp("saved"), max_steps=6)
    return root


@pytest.fixture
def root(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "root")


def manifest_in(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["sha256"]
    return manifest


def write_with_checksum(folder, manifest):
    checksum = hashlib.sha256(json.dumps(manifest, separators=(",", ":")).encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest | {"sha256": checksum}))


def mutate(value, chance):
    """A copy with one entry removed or replaced. The walk gives each level of the tree its share of the changes."""
    owner = value = copy.deepcopy(value)
    while True:
        key = chance.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
        if not (isinstance(owner[key], dict | list) and owner[key] and chance.random() < 0.85):
            break
        owner = owner[key]
    if chance.random() < 0.3:
        del owner[key]
    else:
        owner[key] = chance.choice(JUNK)
    return value


def scramble(content, chance):
    place, length = chance.randrange(len(content)), chance.choice([1, 1, 2, 50])
    inserted = chance.choice([b"", chance.randbytes(length), b"[" * 5000, b'"', b"9" * 5000, b"\0" * length])
    return content[:place] + inserted + chance.choice([content[place + length :], b""])


def damage_of(folder):
    """The message that names the damage, or None once everything in the checkpoint has been read."""
    try:
        checkpoint = open_checkpoint(Folder.at(folder), LocalCommunicator(torch.device("cpu")))
        weights_for_use(checkpoint.manifest)
        checkpoint.decode({key: node for key, node in checkpoint.manifest.items() if key != "tensors"})
    except DamagedError as error:
        assert str(folder) in str(error)
        return str(error)
    return None


def test_the_schema_knows_every_tag_that_is_written(saved):
    assert damage_of(checkpoint_at(saved, 6)) is None
    text = json.dumps([manifest_in(checkpoint_at(saved, 6)), tree.Encoder().encode(collections.Counter("a"), "")])
    assert all(f'"$": "{tag}"' in text for tag in ("array", "sparse", "bytes", "path", "deque", "defaultdict"))


def test_keys_that_a_later_release_adds_are_no_damage(root):
    manifest = manifest_in(folder := checkpoint_at(root, 6))
    for part in manifest, manifest["optimizers"][0], manifest["schedulers"][0], manifest["ranks"][0]["data"]:
        part["new"] = {"$": "tuple", "items": [1]}
    write_with_checksum(folder, manifest)
    assert damage_of(folder) is None


def test_scrambled_bytes_of_a_manifest_are_named(root):
    path, chance = checkpoint_at(root, 6) / "manifest.json", random.Random(0)
    content = path.read_bytes()
    for _ in range(200):
        path.write_bytes(damaged := scramble(content, chance))
        assert "manifest.json is" in (damage_of(path.parent) or "") or json.loads(damaged) == json.loads(content)


@pytest.mark.parametrize("source", ["one rank", "two ranks"])
def test_a_changed_manifest_with_a_matching_checksum_is_named_or_readable(root, source, capsys):
    fixture = ROOT / "tests/fixtures/checkpoint-v1"
    folder = checkpoint_at(root, 6) if source == "one rank" else shutil.copytree(fixture, root / "fixture")
    manifest, chance, named = manifest_in(folder), random.Random(0), 0
    for _ in range(100):
        write_with_checksum(folder, mutate(manifest, chance) | {"version": 1})
        if damage_of(folder) is None:
            main(["inspect", str(folder), "--tensors"])
        else:
            named += 1
    assert named > 50


def test_chunks_must_cover_their_tensor_exactly(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", tmp_path / "fixture")
    manifest = manifest_in(folder)
    first, second = manifest["tensors"]["model/net.head.weight"]["chunks"]
    for offsets in first["offsets"], [2, 0], [1, 1]:
        second["offsets"] = offsets
        write_with_checksum(folder, manifest)
        assert "net.head.weight' has chunks that do not cover it" in damage_of(folder)


def test_a_changed_tensor_header_with_a_matching_checksum_is_named(root):
    folder, chance = checkpoint_at(root, 6), random.Random(0)
    manifest, content = manifest_in(folder), (folder / SHARD).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    texts = [DEEP, b"null", *(json.dumps(mutate(header, chance)).encode() for _ in range(60))]
    texts += [scramble(content[8:end], chance) for _ in range(40)]
    files = [len(text).to_bytes(8, "little") + text + content[end:] for text in texts]
    unnoticed = 0
    for damaged in b"", b"\xff" * 8 + content[8:], content + b"\0", content[:-1], *files:
        (folder / SHARD).write_bytes(damaged)
        manifest["files"][SHARD] = {"bytes": len(damaged), "sha256": hashlib.sha256(damaged).hexdigest()}
        write_with_checksum(folder, manifest)
        message = damage_of(folder)
        assert message is None or f"{SHARD} is altered" in message
        unnoticed += message is None
    # Changes to what no reader uses, such as DCP_VERSION.
    assert unnoticed < 5


def without(*path):
    def spoil(folder):
        owner = manifest = manifest_in(folder)
        for key in path[:-1]:
            owner = owner[key]
        del owner[path[-1]]
        write_with_checksum(folder, manifest)

    return spoil


def nested_with_checksum(folder):
    write_with_checksum(folder, manifest_in(folder) | {"user": {"a": json.loads("[" * 600 + "]" * 600)}})


SPOILERS = {
    "nested more than": lambda folder: (folder / "manifest.json").write_bytes(DEEP),
    "levels deep": nested_with_checksum,
    "bytes": lambda folder: os.truncate(folder / "manifest.json", 1 << 36),
    "'tensors' is missing": without("tensors"),
    "'settings' is missing": without("settings"),
    "'ranks/0/data/updates' is missing": without("ranks", 0, "data", "updates"),
    "names a tensor that the checkpoint does not have": without("tensors", "model/net.head.weight"),
}


@pytest.mark.parametrize("words", SPOILERS)
def test_last_falls_back_and_the_commands_name_the_damage(root, words, capsys):
    SPOILERS[words](folder := checkpoint_at(root, 6))
    for command in ["inspect", str(folder)], ["export", str(folder), "out"]:
        with pytest.raises(SystemExit, match="1"):
            main(command)
        assert words in "".join(capsys.readouterr())
    with recorded_warnings() as messages:
        assert fit(root, max_steps=6)[2][0] == (1, 3)
    assert [f"{folder}/manifest.json is altered" in message and words in message for message in messages] == [True]
    assert damage_of(folder) is None


def test_state_that_is_too_deep_to_read_is_refused_when_it_is_saved(tmp_path):
    class Deep(Linear):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["deep"] = json.loads("[" * 200 + "]" * 200)

    assert "nested more than" in error_of(trainer(default_root_dir=tmp_path).fit, Deep(), rows(4))


def test_a_damaged_record_or_lock_of_a_run_stops_nothing(tmp_path):
    chance, record = random.Random(0), {"job": "slurm 1", "lives": {"launch a": "1"}, "update_size": 3}
    holder = {"host": "elsewhere", "pid": 1, "time": 0}
    local = runs.new_run(Folder.at(tmp_path))
    remote = runs.new_run(Folder.at(f"memory://{tmp_path}"))
    for _ in range(100):
        for run, name, value in (local, runs.RECORD, record), (remote, lock.LOCK, holder):
            changed = json.dumps(mutate(value, chance)).encode()
            run.write(name, [chance.choice([DEEP, changed, changed, scramble(changed, chance), b"[[1, 2]]"])])
        with recorded_warnings() as messages, lock.locked(remote):
            runs.run_of_an_earlier_attempt(Folder.at(tmp_path), {"launch a": "2"})
            assert runs.record_of(local).get("update_size") in (None, 3, 7) or messages == []
        assert all("run.json is damaged" in message for message in messages)
    local.write(runs.RECORD, [DEEP])
    with recorded_warnings() as messages:
        assert runs.record_of(local) == {}
    assert len(messages) == 1


@pytest.fixture
def job():
    (job := trainer(max_steps=1)).fit(Linear(), rows(4))
    return job


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("text", ['{"format": "mine"}\n{"a": 1}\n', "my notes", ""])
@pytest.mark.parametrize(
    "name", ["manifest.json", "UNFINISHED", ".manifest.json.partial", "shard-1-2.safetensors", SHARD]
)
def test_a_folder_with_a_users_file_of_any_name_is_refused_and_untouched(job, name, text):
    (folder := Path("checkpoints/step-00000001")).mkdir(parents=True)
    (folder / name).write_text(text)
    if not text:
        (folder / "a.wav").touch()
    before = contents(folder)
    assert "holds other files" in error_of(job.save_checkpoint, folder)
    assert contents(folder) == before


def test_a_users_files_beside_a_checkpoint_outlast_saves_and_failed_saves(job):
    job.save_checkpoint("a")
    own = {"notes.txt": b"a", "shard-1-2.safetensors": b"b", "shard-00000-0-v2.safetensors": b"my own weights"}
    for name, content in own.items():
        Path("a", name).write_bytes(content)
    job.save_checkpoint("a")
    job.model.net.weight.data.fill_(torch.nan)
    assert "not finite" in error_of(job.save_checkpoint, "a")
    assert sorted(os.listdir("a")) == sorted([*own, "manifest.json", "shard-00000-0-v3.safetensors"])
    assert own.items() <= contents("a").items()
    for name in "UNFINISHED", "manifest.json":
        Path("a", name).write_text('{"mine": 1}')
        assert name in error_of(job.save_checkpoint, "a")
        Path("a", name).unlink()


@pytest.mark.parametrize(
    "changes",
    [
        {"manifest.json": None},
        {"manifest.json": b""},
        {"manifest.json": b'{"format": "abreast-checkpoint", "vers'},
        {"manifest.json": b"\0garbage"},
        {"manifest.json": DEEP},
        {SHARD: None},
        {SHARD: b"garbage in place of the tensors"},
        {"UNFINISHED": b""},
        {"UNFINISHED": b"", "manifest.json": None, SHARD: None},
        {"UNFINISHED": b"", "manifest.json": None, SHARD: b"", ".manifest.json.partial": b""},
    ],
)
def test_a_damaged_or_unfinished_checkpoint_can_be_saved_over(job, changes):
    job.save_checkpoint("a")
    for name, content in changes.items():
        Path("a", name).unlink() if content is None else Path("a", name).write_bytes(content)
    job.save_checkpoint("a")
    assert damage_of(Path("a").absolute()) is None
    left = contents("a")
    if changes.get("manifest.json") in (b"\0garbage", DEEP):
        assert left.pop("manifest.json.damaged-1") == changes["manifest.json"]
    assert len(left) == 2
