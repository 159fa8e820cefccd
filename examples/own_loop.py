"""tiny_gpt.py's model, trained by a hand-written loop. Stop it with Ctrl-C, and run it again with other flags."""

import argparse

import torch
from tiny_gpt import GPT, Text

import abreast


def train(text, steps, stop=None, **settings):
    """Returns the weights on rank 0. `stop` ends this call early, and leaves the schedule as long as it is."""
    with abreast.Session(accelerator="cpu", global_batch_size=24, seed=0, keep_checkpoints=2, **settings) as run:
        torch.manual_seed(0)
        model = run.setup_model(lambda: GPT(len(text.alphabet)))
        optimizer = run.setup_optimizer(torch.optim.AdamW(model.parameters(), fused=True))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, pct_start=0.2)
        batches = run.setup_loader(text.train)
        run.track(scheduler=scheduler)
        run.resume("last")

        for batch in batches.until(step=stop or steps):
            result = run.forward_backward(batch, model.loss)
            run.optimizer_step(optimizer, max_norm=1.0)
            scheduler.step()
            run.log("loss", result.loss)
            if run.step % 300 == 0 or run.step == (stop or steps):
                run.evaluate(text.val, lambda micro: {"val_loss": model.loss(micro)})
                run.save()
        return run.full_state_dict()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--strategy", default="ddp")
    parser.add_argument("--devices", type=int, default=2)
    train(Text(), **vars(parser.parse_args()), default_root_dir="own-loop")
