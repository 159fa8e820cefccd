"""Runs whose folder is in a real S3 server, MinIO, on loopback."""

import json
import os
import subprocess
import time
import urllib.request
import uuid

import fsspec
import pytest
from resuming import attempt
from safetensors.torch import load_file
from support import assert_close, error_of, free_port, recorded_warnings, wait_until

from abreast.callbacks import Callback
from abreast.checkpoint import lock
from abreast.cli import main
from abreast.testing import run_ranks

KEY, SECRET = "abreast", "only-for-tests"


def is_ready(server, endpoint):
    """An open port is not enough: MinIO answers on it before it can store anything."""
    assert server.poll() is None, "MinIO has exited."
    try:
        with urllib.request.urlopen(f"{endpoint}/minio/health/cluster", timeout=5) as answer:
            return answer.status == 200
    except OSError:
        return False


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    address, folder = f"127.0.0.1:{free_port()}", tmp_path_factory.mktemp("s3")
    options = "--quiet", "--address", address, "--certs-dir", folder / "certs"
    with subprocess.Popen(["minio", "server", *options, folder / "data"], env=os.environ | settings) as server:
        try:
            wait_until(lambda: is_ready(server, f"http://{address}"))
            yield f"http://{address}"
        finally:
            server.kill()


def variables(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@pytest.fixture
def s3(endpoint, monkeypatch):
    for name, value in variables(endpoint).items():
        monkeypatch.setenv(name, value)
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def root(s3):
    s3.mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}/experiment"


def attempt_at(endpoint, *arguments):
    os.environ.update(variables(endpoint))
    return attempt(*arguments, logger=True)


def test_a_run_resumes_falls_back_and_exports(s3, endpoint, root, tmp_path):
    run_ranks(attempt_at, 2, endpoint, root, "fsdp", 2)
    attempt(root, stop=6, logger=True)
    folder = f"{root}/runs/run-001"
    assert [name.rpartition("/")[2] for name in s3.ls(f"{folder}/checkpoints")] == ["step-00000004", "step-00000006"]
    s3.pipe(shard := f"{folder}/checkpoints/step-00000006/shard-00000-0.safetensors", s3.cat(shard)[:-1])
    with recorded_warnings() as messages:
        weights, metrics, seen = attempt(root, logger=True)
    assert [f"{shard} is truncated" in message for message in messages] == [True]
    assert seen[0] == (1, 0)
    assert_close((weights, metrics), attempt(tmp_path / "whole", logger=True)[:2])
    logs = s3.cat(f"{folder}/metrics.jsonl"), (tmp_path / "whole/runs/run-001/metrics.jsonl").read_bytes()
    remote, local = ([(line["step"], line["span"]) for line in map(json.loads, log.splitlines())] for log in logs)
    assert remote == local
    main(["inspect", f"{folder}/checkpoints/step-00000012"])
    main(["export", folder, "out"])
    assert_close(load_file("out/model.safetensors"), weights, 0)


def test_a_new_run_gets_its_own_folder_and_a_live_one_is_not_shared(s3, endpoint, root, monkeypatch):
    class Intruder(Callback):
        def on_train_start(self, trainer, module):
            self.message = run_ranks(error_of, 1, attempt_at, endpoint, root)[0]

    attempt(root, stop=2)
    attempt(root, callbacks=[intruder := Intruder()], max_steps=3)
    assert f"Another job (process {os.getpid()} on" in intruder.message
    # The lease of a job that died on another machine lapses.
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 2)
    s3.pipe(f"{root}/runs/run-001/lock", json.dumps({"host": "elsewhere", "pid": 1, "time": time.time()}).encode())
    assert attempt(root, max_steps=4)[2] == [(0, 9)]
    attempt(root, ckpt_path=None, max_steps=1)
    assert [name.rpartition("/")[2] for name in s3.ls(f"{root}/runs")] == ["run-001", "run-002"]


def test_a_bucket_that_is_not_there_is_found_before_the_first_step(s3):
    assert "Cannot make a folder for the run in s3://absent/runs" in error_of(attempt, "s3://absent")
