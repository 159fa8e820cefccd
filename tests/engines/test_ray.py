"""A real Ray cluster of two nodes, on loopback."""

import os
import tempfile
from pathlib import Path

import cluster_job
import pytest
from support import ROOT, Linear, error_of, rows, trainer

import abreast


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks cloud metadata services where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": f"{ROOT}/tests:{ROOT}/src",
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 2, "num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
        head = node | {"include_dashboard": False, "resources": {"TPU": 0}}
        nodes = Cluster(initialize_head=True, head_node_args=head)
        try:
            nodes.add_node(resources={"TPU": 0, "special": 2}, **node)
            ray.init(address=nodes.address, _node_ip_address="127.0.0.1")
            yield
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_a_driver_gets_the_weights_and_metrics_of_a_fit_that_has_lost_a_worker(tmp_path, capsys):
    options = {"launcher": "ray", "devices": 1, "num_nodes": 2, "enable_progress_bar": True}
    job, model = cluster_job.train(tmp_path, fault="kill", **options)
    cluster_job.assert_trained(tmp_path, ranks=2, nodes=2, reporters=1)
    assert job.callback_metrics["val_loss"] == pytest.approx(model.loss(next(iter(rows(9, 9)))).item(), abs=1e-5)
    assert [step for step, _ in cluster_job.steps_taken(tmp_path)][-10:] == [7, *range(7, 16)]
    shown = capsys.readouterr()
    assert "The Ray worker of rank 1 is lost. Restart 1 of 3." in shown.err
    assert "Trained for 15 steps" in shown.out


def test_ranks_are_placed_by_resources_and_an_error_is_not_retried():
    import ray

    class Tells(Linear):
        def predict_step(self, batch, batch_idx):
            if batch_idx == 1:
                raise KeyError(ray.get_runtime_context().get_node_id(), os.environ["ABREAST_LIFE"])

    with pytest.raises(KeyError) as caught:
        trainer(launcher=abreast.RayLauncher(resources={"special": 1}), devices=2).predict(Tells(), rows(8))
    (special,) = [node["NodeID"] for node in ray.nodes() if "special" in node["Resources"]]
    assert caught.value.args == (special, "0")


def test_a_job_that_does_not_fit_says_what_it_needs():
    launcher = abreast.RayLauncher(resources={"special": 2}, placement_timeout=1)
    message = error_of(trainer(launcher=launcher, devices=2).fit, Linear(), rows(8))
    assert "1 node(s) with {'CPU': 2.0, 'special': 4} each" in message
    assert "say how many ranks" in error_of(trainer, launcher="ray")


def test_a_trainer_inside_ray_train_joins_its_job_and_resumes_when_ray_restarts_it(tmp_path):
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    folder = str(tmp_path)
    config = RunConfig(storage_path=str(tmp_path / "ray"), failure_config=FailureConfig(max_failures=1))
    TorchTrainer(
        lambda: cluster_job.train(folder, fault="kill") and None,
        scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 1, "special": 1}),
        run_config=config,
    ).fit()
    cluster_job.assert_trained(tmp_path, ranks=2)
    assert [step for step, _ in cluster_job.steps_taken(tmp_path)][-10:] == [7, *range(7, 16)]
