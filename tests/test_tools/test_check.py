"""`abreast check`, on jobs that are sound and on one with each fault."""

import os
import re

import pytest
import torch
from support import ROOT, finish, run, start, trainer, write
from test_session.test_across_batch import Contrastive
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import abreast
from abreast.testing.data import Rows
from abreast.testing.tasks import PADDING, VOCABULARY, Language, Regression

pytestmark = pytest.mark.extended


class WithBatchNorm(Regression):
    def __init__(self):
        super().__init__()
        self.net.entry = nn.Sequential(self.net.entry, nn.SyncBatchNorm(8))


class Unweighted(Language):
    batch_weight = abreast.Module.batch_weight


class ByRank(Regression):
    def loss(self, batch, batch_idx):
        return super().loss(batch, batch_idx) * (1 + self.global_rank * (self.global_step >= 2))


class OwnGenerator(Regression):
    def setup(self, stage):
        self.noise = torch.Generator()
        self.noise.seed()

    def forward(self, inputs):
        return super().forward(inputs + torch.randn(inputs.shape, generator=self.noise))


class Forgetful(Regression):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def on_update_end(self):
        self.temperature *= 0.5

    def criterion(self, output, batch):
        return super().criterion(output, batch) * self.temperature


def tokens():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randint(VOCABULARY, (40, 6), generator=generator)
    targets = inputs.masked_fill(torch.arange(6) > torch.arange(40)[:, None] % 5, PADDING)
    return DataLoader(list(zip(inputs, targets, range(40), strict=True)), 4)


@pytest.mark.parametrize(
    ("kind", "failing", "place", "cause"),
    [
        (WithBatchNorm, [0], (1, "net.entry.0.weight"), "BatchNorm (net.entry.1)"),
        (Unweighted, [2], (1, "net.entry.weight"), "a token loss without batch_weight"),
        (ByRank, [0], (3, "net.entry.weight"), "rank-dependent code: ByRank uses global_rank"),
        (
            OwnGenerator,
            [0, 1],
            (1, "net.entry.weight"),
            "unseeded generator: the run's seed does not reach OwnGenerator.noise",
        ),
        (Forgetful, [1], (3, "net.entry.weight"), "state missing from the checkpoint (Forgetful.temperature)"),
    ],
)
def test_each_fault_is_placed_and_named(kind, failing, place, cause):
    data = tokens() if kind is Unweighted else DataLoader(Rows(40), 4, shuffle=True)
    verdicts = abreast.check(trainer(max_epochs=9), kind(), data)
    assert [number for number, verdict in enumerate(verdicts) if verdict.same is False] == failing
    first = verdicts[failing[0]]
    assert (first.step, first.name) == place
    assert cause in first.cause


class Nudged(Regression):
    """Another rank's loss is larger by a few units in the last place."""

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + 3e-7 * self.global_rank * (self.global_step == 2))


def test_an_exact_job_is_compared_bit_for_bit_in_its_own_precision():
    job = trainer(max_epochs=1, global_batch_size=8, exact=True, precision="bf16-mixed")
    verdicts = abreast.check(job, Language(), tokens(), tokens(), strategy="fsdp")
    assert [verdict.detail for verdict in verdicts[:2]] == ["bit for bit"] * 2


def test_an_exact_job_fails_on_the_smallest_difference():
    found = abreast.check(trainer(max_epochs=9, exact=True), Nudged(), DataLoader(Rows(40), 4))[0]
    assert (found.same, found.step, "net.entry.weight" in found.name) == (False, 3, True)


def test_a_loss_over_the_whole_batch_is_no_fault():
    verdicts = abreast.check(trainer(max_epochs=1), Contrastive(), DataLoader(Rows(40), 4))
    assert [verdict.same for verdict in verdicts] == [True, True, None]


def test_a_sound_job_passes_under_fsdp_and_is_left_as_it_was(tmp_path):
    model, job = Language(), trainer(max_epochs=9, global_batch_size=12)
    before = model.net.head.weight.clone()
    assert [verdict.same for verdict in abreast.check(job, model, tokens(), tokens(), strategy="fsdp")] == [True] * 3
    assert torch.equal(model.net.head.weight, before)
    assert (job.global_step, list(tmp_path.iterdir())) == (0, [])


class ReturnsItsWeight(Unweighted):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch, batch_idx), "weight": Language.batch_weight(self, batch)}


class Complex(Regression):
    def __init__(self):
        super().__init__()
        self.phase = nn.Parameter(torch.ones(3, dtype=torch.complex64))

    def criterion(self, output, batch):
        return super().criterion(output * self.phase.abs().mean(), batch)


class Curriculum(Rows):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__((index + self.epoch) % len(self))


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (ReturnsItsWeight, tokens),
        (Complex, lambda: DataLoader(Curriculum(80), 4, shuffle=True, generator=torch.Generator().manual_seed(0))),
    ],
)
def test_sound_jobs_pass(kind, data):
    assert [verdict.same for verdict in abreast.check(trainer(max_epochs=9), kind(), data())] == [True] * 3


class CountsEpochsElsewhere(IterableDataset):
    def __iter__(self):
        os.environ["PASSES"] = str(passes := int(os.environ.get("PASSES", 0)) + 1)
        return (Rows(80)[(index + passes) % 80] for index in range(80))


class EpochEndByRank(Regression):
    def on_train_epoch_end(self):
        self.factor = 1 + self.global_rank

    def criterion(self, output, batch):
        return super().criterion(output, batch) * getattr(self, "factor", 1)


class ByTheHashSeed(Regression):
    def criterion(self, output, batch):
        return super().criterion(output, batch) * (1 + hash("text") % 10**6 / 10**6)


class Penalty(Regression):
    def loss(self, batch, batch_idx):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(inputs).sum(), inputs, create_graph=True)
        return slope.square().mean()


class OwnNoise(Rows):
    def __init__(self):
        super().__init__(80)
        self.generator = torch.Generator().manual_seed(0)

    def __getitem__(self, index):
        return super().__getitem__(int(torch.randint(80, (), generator=self.generator)))


class WarmsUpByEpoch(Regression):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)


@pytest.mark.parametrize(
    ("kind", "data", "strategy", "comparison", "cause"),
    [
        (Regression, CountsEpochsElsewhere(), "ddp", "resumed at step 3 against unbroken, with short", "missing"),
        (EpochEndByRank, Rows(80), "ddp", "1 process against 2 under ddp, with short", "rank-dependent"),
        (ByTheHashSeed, Rows(80), "ddp", "1 process against 2 under ddp", "differs from itself"),
        (WarmsUpByEpoch, Rows(80), "ddp", "a schedule against its interval", "a learning rate of 0"),
        (Penalty, Rows(80), "pipeline", "1 process against 2 under pipeline", "gradient penalty"),
        (Regression, OwnNoise(), "ddp", "the batches against a for loop's", "each worker has its own copy"),
    ],
)
@pytest.mark.filterwarnings("ignore::abreast.AbreastWarning")
def test_faults_of_data_epochs_schedules_and_strategies(kind, data, strategy, comparison, cause):
    loader = DataLoader(data, 4, num_workers=2 * isinstance(data, OwnNoise))
    verdicts = abreast.check(trainer(max_epochs=9), kind(), loader, strategy=strategy)
    (found,) = (verdict for verdict in verdicts if verdict.comparison.startswith(comparison))
    assert found.same is False
    assert cause in found.cause


SEARCH = """
    import random
    import abreast, torch
    from abreast.testing.data import Rows
    from abreast.testing.tasks import Regression

    rate = random.uniform(0.01, 0.1)

    class Searched(Regression):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), rate)

    abreast.Trainer(max_epochs=1).fit(Searched(), torch.utils.data.DataLoader(Rows(40), 4))
"""


def verdicts_in(output):
    """Each comparison that the command has printed, with its verdict."""
    return re.findall(r"^(\S.*? against .*?)  +(same|DIFFERS|not judged)  ", output, re.MULTILINE)


LAYOUTS, RESUMED = "1 process against 2 under ddp", "resumed at step 2 against unbroken"
HALVES = "a batch against its two halves"
ALL_SAME = [(LAYOUTS, "same"), (RESUMED, "same"), (HALVES, "same")]


def test_the_command_finds_settings_that_each_rank_would_draw_for_itself(tmp_path):
    code, output = run("-m", "abreast", "check", write(tmp_path / "train.py", SEARCH), cwd=tmp_path)
    assert (code, output.count("DIFFERS")) == (1, 1), output
    assert verdicts_in(output) == [*ALL_SAME, ("the script against itself", "DIFFERS")], output
    assert "lr in group 0 of optimizer 0 (SGD) is 0.0" in output


SCRIPT = """
    import abreast.lightning as L
    from lightning_scripts import classifier, package

    L.seed_everything(0)
    _, model, data = classifier(package("abreast.lightning"))
    model.register_forward_hook(lambda layer, inputs, output: output * (1 + layer.global_rank))
    L.Trainer(accelerator="gpu", devices=8, max_epochs=9, precision="bf16-mixed").fit(model, **data)
    print("trained")
"""


def test_the_command_rehearses_a_script_that_is_written_for_other_hardware(tmp_path):
    code, output = run("-m", "abreast", "check", write(tmp_path / "train.py", SCRIPT), cwd=tmp_path)
    assert (code, output.count("DIFFERS"), "trained" in output) == (1, 1, False), output
    assert verdicts_in(output) == [(LAYOUTS, "DIFFERS"), (RESUMED, "same"), (HALVES, "same")], output
    assert "first after step 1, in net.0.weight" in output
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_the_command_rehearses_a_config_file():
    code, output = finish(start("-m", "abreast", "check", "--config", "examples/digits.yaml", cwd=ROOT), 280)
    assert code == 0, output
    assert verdicts_in(output) == ALL_SAME, output
