"""The manual's code, run as it stands there."""

import os
import random
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torchmetrics
from support import ROOT, Linear, finish, rows, start, trainer

import abreast
from abreast.testing import run_ranks
from abreast.testing.tasks import Block

pytestmark = pytest.mark.extended
TUTORIAL, OWN_LOOP = ROOT / "docs/start/tutorial.md", ROOT / "docs/start/your-own-loop.md"
# These need an engine, a model from the hub or an installed plug-in, and their like runs in the tests of those.
ELSEWHERE = ("ray.init", "deepspeed_stage", '"tpu"', "distilgpt2", "tuned/model", "check_conformance")


def blocks_in(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def shell(command, folder):
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    code, output = finish(start("-ec", command, cwd=folder, python="sh", env=path), timeout=400)
    assert code == 0, output
    return output


@pytest.mark.timeout(900)
def test_the_tutorial_ends_with_the_model_of_an_unbroken_run(tmp_path):
    output = ""
    for language, code in blocks_in(TUTORIAL):
        if language == "python":
            (tmp_path / code.partition("\n")[0].removeprefix("# ")).write_text(code, encoding="utf-8")
        else:
            output += shell(code, tmp_path)
    for words in "1 process against 2 under fsdp", "resuming at step 50", "ddp on 3 CPU processes", "Wrote report.html":
        assert words in output
    (tmp_path / "unbroken").mkdir()
    unbroken = re.findall(r"val_loss +\| +(\S+)", shell("python ../train.py single 1 100", tmp_path / "unbroken"))
    assert float(output.split()[-1]) == pytest.approx(float(unbroken[-1]), abs=1e-3)


def test_the_loops_of_plain_pytorch_accelerate_and_a_session_end_alike(tmp_path):
    scripts = {code.partition("\n")[0].removeprefix("# "): code for _, code in blocks_in(OWN_LOOP)}
    for name, code in scripts.items():
        (tmp_path / name).write_text(code, encoding="utf-8")
    outputs = {name: shell(f"python {name}", tmp_path) for name in scripts if name != "common.py"}
    plain, *others = (
        float(re.search(r"^val_loss (\S+)", outputs[name], re.MULTILINE)[1])
        for name in ("plain.py", "session.py", "with_accelerate.py")
    )
    assert others == pytest.approx([plain, plain], abs=1e-4)
    assert ("Trained for 20 steps" in outputs["gan.py"], "Trained for 50 steps" in outputs["notebook.py"]) == (
        True,
        True,
    )


def run_snippets(snippets):
    """Those that speak of `self` are the body of a step, and the others follow a script's opening."""

    class Host(Linear):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            own = {"logits": batch[0], "labels": batch[2] % 6, "optimizer": optimizer, "scheduler": None}
            own |= {"loss": self.loss(batch), "mask": batch[0] > 0}
            exec(f"def body(self, batch):\n{textwrap.indent(code, '    ')}", scope := names | own)
            done.append(scope["body"](self, batch[0]) or True)
            return self.loss(batch)

    done = []
    for code in snippets:
        os.mkdir(folder := str(len(done)))
        os.chdir(folder)
        names = {"abreast": abreast, "torch": torch, "random": random, "DataLoader": torch.utils.data.DataLoader}
        names |= {"trainer": trainer(), "task": Linear(), "model": Linear(), "train": rows(64), "val": rows(8)}
        names |= {"optimizer": Linear().configure_optimizers(), "Block": Block, "download_and_tokenise": list}
        if "self." in code or code.startswith("return"):
            host = Host()
            host.encoder, host.accuracy = host.net, torchmetrics.Accuracy("multiclass", num_classes=6)
            trainer(max_steps=1).fit(host, rows(4))
        else:
            exec(code, names)
            done.append(folder)
        os.chdir("..")
    return len(done)


def test_the_other_pages_python_runs():
    pages = [page for page in sorted((ROOT / "docs").rglob("*.md")) if page not in (TUTORIAL, OWN_LOOP)]
    snippets = [code for page in pages for language, code in blocks_in(page) if language == "python"]
    snippets = [code for code in snippets if not any(words in code for words in ELSEWHERE)]
    assert run_ranks(run_snippets, 1, snippets, timeout=280) == [len(snippets)]


def test_the_readmes_links_lead_somewhere():
    """`make docs` checks the links of the pages under docs/."""

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    readme, broken = ROOT / "README.md", []
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", readme.read_text(encoding="utf-8")):
        target = ROOT / file if file else readme
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []
