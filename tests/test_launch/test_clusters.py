"""Reading a launcher's variables, meeting, and restarts. The real schedulers are in tests/engines."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import cluster_job
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Linear, error_of, extended, finish, free_port, rows, run, start, trainer, wait_until, write

from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder
from abreast.config import Job
from abreast.distributed import rendezvous as meeting
from abreast.launch import clusters, slurm

STEP = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_NODELIST": "gpu[09-10]",
    "SLURM_STEP_TASKS_PER_NODE": "4,3",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "1",
}
# What enroot's hook for PyTorch adds in an NGC container.
ENROOT = {"RANK": "5", "WORLD_SIZE": "7", "LOCAL_RANK": "1", "MASTER_ADDR": "gpu09", "MASTER_PORT": "61041"}
MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
PODS = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_MASTER_ADDR": "job-0", "PET_MASTER_PORT": "23456"}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
BARE = {"RANK": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "job-0"}


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return lambda values: [monkeypatch.setenv(*item) for item in values.items()]


@pytest.mark.parametrize(
    ("values", "name", "place", "host"),
    [
        (STEP, "Slurm", (5, 7, 1, 2, 3), "gpu09"),
        ({**STEP, "WORLD_SIZE": "7", "MASTER_ADDR": "fast"}, "Slurm", (5, 7, 1, 2, 3), "fast"),
        ({**STEP, "PMI_RANK": "5", "PMI_SIZE": "7"}, "Slurm", (5, 7, 1, 2, 3), "gpu09"),
        ({**STEP, **ENROOT}, "Slurm", (5, 7, 1, 2, 3), "gpu09"),
        ({**MPICH, **ENROOT, "RANK": "3", "WORLD_SIZE": "4"}, "MPICH", (3, 4, 1, 2, 2), "gpu09"),
        ({**STEP, **MPICH}, "MPICH", (3, 4, 1, 2, 2), None),
        ({**STEP, **BARE, "LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "a"}, "torchrun", (2, 3, 0, 3, 1), "job-0"),
        ({**BARE, "KUBERNETES_SERVICE_HOST": "x"}, "Kubeflow", (2, 3, 0, 3, 1), "job-0"),
        ({**PODS, "PET_NPROC_PER_NODE": "auto"}, "Kubeflow", (2, 3, 0, 3, 1), "job-0"),
    ],
)
def test_the_innermost_launcher_is_found(variables, values, name, place, host):
    variables(values)
    cluster, job = clusters.detect(), trainer()
    assert (cluster.name, cluster.host) == (name, host)
    assert (job.global_rank, job.world_size, job.local_rank, job.num_nodes, job.strategy.devices) == place


@pytest.mark.parametrize(
    "change",
    [
        {"SLURM_STEP_ID": "4294967290"},
        {"SLURM_STEP_ID": ""},
        {"SLURM_STEP_NUM_TASKS": "1"},
        {**ENROOT, "SLURM_STEP_NUM_TASKS": "1", "RANK": "0", "WORLD_SIZE": "1"},
    ],
    ids=["salloc", "batch_script", "one_task", "one_task_under_enroot"],
)
def test_a_slurm_process_without_peers_is_no_job(variables, change):
    variables({**STEP, "SLURM_NTASKS": "7", **change})
    assert (trainer().world_size, trainer(devices=2).world_size) == (1, 2)
    assert "Start it with `srun`" in error_of(trainer, num_nodes=2)


def test_each_slurm_step_and_each_restart_has_a_port_of_its_own(variables):
    ports = []
    for change in {}, {"SLURM_PROCID": "0"}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "42"}, {"MASTER_PORT": "7"}:
        variables({**STEP, **change})
        ports.append(clusters.detect().port)
    assert ports[0] == ports[1]
    assert len(set(ports)) == 4
    assert ports[-1] == 7


@pytest.mark.parametrize(
    ("values", "options", "words"),
    [
        (
            STEP,
            {"devices": 4},
            "devices=4, but this process is in a job of 7 ranks on 2 node(s), which means devices=3",
        ),
        (MPICH, {"num_nodes": 1}, "num_nodes=1, but this process is in a job of 4 ranks on 2 node(s)"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, {}, "without MASTER_ADDR it cannot join them"),
        ({"NODE_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a"}, {}, "without RANK it cannot join them"),
        ({**BARE, "RANK": "3"}, {}, "rank 3 of a job of 3 ranks"),
        ({**PODS, **BARE, "PET_NPROC_PER_NODE": "8"}, {}, "8 ranks in each pod"),
    ],
)
def test_ranks_never_train_unrelated_models(variables, values, options, words):
    variables(values)
    assert words in error_of(trainer, **options)


def test_node_lists():
    assert slurm.expand_nodes("a[08-10,7],b,r[1-2]n[1-2].x") == [
        *("a08", "a09", "a10", "a7", "b"),
        *("r1n1.x", "r1n2.x", "r2n1.x", "r2n2.x"),
    ]
    assert slurm.tasks_per_node("4(x2),3") == [4, 4, 3]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 120), st.integers(0, 12)), min_size=1, max_size=4), st.integers(1, 4))
def test_any_ranges_expand_to_their_names(spans, width):
    ranges = ",".join(f"{first:0{width}}-{first + more:0{width}}" for first, more in spans)
    names = [f"n{number:0{width}}" for first, more in spans for number in range(first, first + more + 1)]
    assert slurm.expand_nodes(f"n[{ranges}],other") == [*names, "other"]


def test_an_array_task_requeues_itself_alone(variables):
    variables({"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "9", "SLURM_ARRAY_TASK_ID": "3"})
    assert slurm.job_name() == "9_3"


def test_a_restarted_job_takes_up_each_of_its_fits_in_order_and_another_job_none(variables, tmp_path):
    def script():
        models = Linear(), Linear()
        for model, steps in zip(models, (2, 3), strict=True):
            trainer(max_steps=steps + int(os.environ["SLURM_RESTART_COUNT"]), default_root_dir="root").fit(
                model, rows(40)
            )
        return [[index for index, _ in model.seen] for model in models]

    variables({"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "0"})
    assert script() == [[0, 1], [0, 1, 2]]
    variables({"SLURM_RESTART_COUNT": "1"})
    assert script() == [[2], [3]]
    variables({"SLURM_JOB_ID": "8"})
    assert script() == [[0, 1, 2], [0, 1, 2, 3]]
    assert len(runs.runs_under(Folder.at("root"))) == 4


def test_a_restart_goes_on_from_its_own_checkpoint_and_not_from_where_it_first_began(variables):
    trainer(max_steps=1, default_root_dir="base").fit(Linear(), rows(40))
    for attempt, steps, seen in (0, 2, [0, 1]), (1, 4, [2, 3]):
        variables({"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(attempt)})
        trainer(max_steps=steps, default_root_dir="tuned").fit(
            model := Linear(), rows(40), None, "base", weights_only=True
        )
        assert [index for index, _ in model.seen] == seen


def test_a_restart_before_the_first_checkpoint_keeps_the_global_batch(variables):
    class Dies(Linear):
        def on_update_end(self):
            raise KeyError

    variables({"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "0"})
    with pytest.raises(KeyError):
        trainer(max_steps=1, default_root_dir="root", accumulate_grad_batches=3).fit(Dies(), rows(40))
    variables({"SLURM_RESTART_COUNT": "1"})
    trainer(max_steps=1, default_root_dir="root").fit(model := Linear(), rows(40))
    assert len(model.seen) == 3


def meet_with(rank, port, timeout, has_store=False):
    nodes = ("gpu09", "gpu10", "gpu11")
    return meeting.meet(
        clusters.Cluster("Slurm", Job(rank, 3, 0, 3), "127.0.0.1", port, "a", rank, nodes, has_store), timeout
    )


def side_by_side(function, ranks):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(function, ranks))


def test_a_node_that_never_arrives_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    port = free_port()
    messages = side_by_side(lambda rank: error_of(meet_with, rank, port, 2), [0, 2])
    assert all("Rank 1 of 3, on node gpu10, did not arrive within 2 s" in message for message in messages)
    port = free_port()
    assert f"Rank 0, on 127.0.0.1, has not answered on port {port} within 1 s" in error_of(meet_with, 1, port, 1)


def test_a_store_that_outlives_the_ranks_gives_each_attempt_a_clean_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    cluster = clusters.Cluster("torchrun", Job(), "127.0.0.1", free_port(), "")
    agents = meeting._open(cluster, "127.0.0.1", 30)
    for attempt in "first", "second":
        stores = side_by_side(lambda rank: meet_with(rank, agents.port, 30, has_store=True), [2, 1, 0])
        assert not stores[0].check(["key"])
        stores[0].set("key", attempt)
        assert [store.get("key").decode() for store in stores] == [attempt] * 3


@pytest.mark.extended
def test_pods_with_kubeflows_variables_train_one_model(tmp_path):
    shared = {"PET_NNODES": "2", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    pods = [
        start(*cluster_job.command(tmp_path), cwd=tmp_path, env={**shared, "PET_NODE_RANK": str(rank), **LOOPBACK})
        for rank in (1, 0)
    ]
    for code, output in map(finish, pods):
        assert code == 0, output
    cluster_job.assert_trained(tmp_path, ranks=2, nodes=2)


@pytest.mark.parametrize(
    ("flags", "options"),
    [([], {"devices": 2}), extended(["--nproc-per-node", "2"], {})],
    ids=["own_ranks", "agents_ranks"],
)
def test_abreast_run_goes_on_from_the_last_checkpoint_after_a_rank_is_killed(tmp_path, flags, options):
    script = cluster_job.command(tmp_path, fault="kill", **options)
    code, output = run("-m", "abreast", "run", "--max-restarts", "1", *flags, *script, cwd=tmp_path)
    assert code == 0, output
    cluster_job.assert_trained(tmp_path, ranks=2)
    assert "rank 1 was killed by SIGKILL" in output
    assert "resuming at step 6" in output
    assert [step for step, _ in cluster_job.steps_taken(tmp_path)][-9:] == list(range(7, 16))


@pytest.mark.extended
def test_abreast_run_passes_a_signal_on_and_restarts_neither_then_nor_after_a_mistake(tmp_path):
    process = start("-m", "abreast", "run", *cluster_job.command(tmp_path, fault="await a signal"), cwd=tmp_path)
    try:
        wait_until((tmp_path / "fault").exists)
        process.send_signal(signal.SIGTERM)
    finally:
        code, output = finish(process)
    assert (code, output.count("stopped by a signal"), "restart " in output) == (143, 1, False), output
    code, output = run("-m", "abreast", "run", *cluster_job.command(tmp_path, global_batch_size=7), cwd=tmp_path)
    assert (code, output.count("is not a multiple"), "restart " in output) == (1, 1, False), output


@pytest.mark.extended
def test_abreast_fit_takes_max_restarts(tmp_path):
    write(
        tmp_path / "task.py",
        """
        import cluster_job, support

        class Task(cluster_job.Task):
            def __init__(self):
                super().__init__(".", "kill")

            def train_dataloader(self):
                return support.rows(37, batch_size=8)

            def on_fit_end(self):
                print("matches", cluster_job.gap_of(self) < 1e-5)
        """,
    )
    saving = "--trainer.callbacks=ModelCheckpoint", "--trainer.callbacks.every_n_train_steps=3"
    arguments = "fit", "--model=task.Task", "--max-restarts", "1", "--trainer.max_epochs=3", *saving
    code, output = run("-m", "abreast", *arguments, cwd=tmp_path)
    assert (code, "resuming at step 6" in output, "matches True" in output) == (0, True, True), output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.py"], "There is no script absent.py"),
        (["--max-restarts", "many", "-m", "x"], "'many' is not a whole number"),
        (["--nnodes", "3:2", "-m", "x"], "a range such as 1:4"),
        (["--nnodes", "2", "-m", "x"], "need --rdzv-endpoint"),
        (["--nnodes", "2", "--rdzv-conf", "join_timeuot=3", "-m", "x"], "Did you mean 'join_timeout'?"),
        (["--rdzv-endpoint", "a:1", "-m", "x"], "Add --nnodes"),
    ],
)
def test_abreast_run_refuses_mistakes_in_one_line(tmp_path, arguments, words):
    code, output = run("-m", "abreast", "run", *arguments, cwd=tmp_path)
    assert (code, output.count("\n")) == (2, 1)
    assert words in output


def test_doctor_describes_the_machine_and_tries_an_all_reduce(tmp_path):
    code, output = run("-m", "abreast", "doctor", cwd=tmp_path)
    assert code == 0, output
    for words in ("torch 2.", "cpu: ", "none: a script", "ready: auto", "2 ranks: the sum is right", "GB/s for 16"):
        assert output.count(words) == 1, output
