"""A real Jupyter kernel."""

import os
import textwrap

import pytest
from jupyter_client.manager import start_new_kernel
from support import ROOT

CLASSES = """
    import time, torch, abreast
    from pathlib import Path
    from support import Linear, plain_fit, rows
    PAUSE = 0

    class Task(Linear):
        def training_step(self, batch, batch_idx):
            time.sleep(PAUSE)
            self.log("<b>x</b>", 1.0, prog_bar=True)
            return super().training_step(batch, batch_idx)

    class Count(abreast.callbacks.Callback):
        updates = 0

        def on_update_end(self, trainer, module):
            self.updates += 1

    def gap(model, reference):
        return max((a - b).abs().max().item() for a, b in zip(model.parameters(), reference.parameters()))

    # After this, a forked rank could hang or crash.
    torch.randn(500, 500, requires_grad=True).square().sum().backward()
    model, reference, count = Task(), Linear(), Count()
    options = dict(accelerator="cpu", global_batch_size=8, log_every_n_steps=1)
"""


@pytest.fixture
def cell(tmp_path):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/src", "IPYTHONDIR": str(tmp_path / "ipython")}
    manager, client = start_new_kernel(startup_timeout=120, cwd=str(tmp_path), env=environment)

    def run(code, interrupt_at_frame=None):
        """The name of the error that the cell ended with, its text, and the frames of its progress bar."""
        texts, frames = [], []

        def note(message):
            content = message["content"]
            texts.extend([content.get("text", ""), *content.get("traceback", [])])
            if message["msg_type"] in ("display_data", "update_display_data"):
                frames.append(content["data"]["text/html"])
                if len(frames) == interrupt_at_frame:
                    manager.interrupt_kernel()

        reply = client.execute_interactive(textwrap.dedent(code), timeout=150, output_hook=note, stop_on_error=False)
        return reply["content"].get("ename"), "".join(texts), frames

    try:
        assert run(CLASSES)[:2] == (None, "")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_fits_follow_each_other_with_a_live_bar_and_can_be_interrupted(cell):
    for number in 1, 2:
        error, text, frames = cell("""
            trainer = abreast.Trainer(devices=2, max_epochs=2, callbacks=[count], **options)
            trainer.fit(model, rows(37), rows(9))
            plain_fit(reference, rows(37, 8), 2)
            print(gap(model, reference) < 1e-5, count.updates, sorted(trainer.callback_metrics))
        """)
        assert (error, text.count("ddp on 2 CPU processes")) == (None, 1), text
        assert f"True {10 * number} ['<b>x</b>', 'loss', 'val_loss']" in text
        assert '<progress value="10" max="10">' in frames[-1]
        assert "&lt;b&gt;x&lt;/b&gt; 1" in frames[-1]

    # The class must still see the notebook's own globals, or this would end before it is interrupted.
    for devices in 2, 1:
        error, text, frames = cell(
            f"""
            PAUSE = 0.3
            model = Task()
            trainer = abreast.Trainer(devices={devices}, max_epochs=20, **options)
            trainer.fit(model, rows(37))
            """,
            interrupt_at_frame=3,
        )
        assert (error, text.count("stopped by Ctrl-C")) == ("Interrupted", 1), text
        assert len(set(frames)) >= 3
        error, text, _ = cell("""
            reference = Linear()
            plain_fit(reference, ([*rows(37, 8)] * 20)[: trainer.global_step])
            print(gap(model, reference) < 1e-5, 3 <= trainer.global_step < 100)
            print([path.read_text() for path in Path("/proc/self/task").glob("*/children") if path.read_text()])
        """)
        assert (error, text) == (None, "True True\n[]\n")
