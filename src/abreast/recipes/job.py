"""A whole fine-tuning job in one folder: it trains or resumes, exports, and scores."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder
from abreast.errors import CheckpointError, ConfigurationError, listed
from abreast.launch import clusters, local_job
from abreast.recipes.task import Task
from abreast.recipes.text_data import TextData
from abreast.session.checkpointing.weights import WEIGHTS_ONLY
from abreast.trainer.module import overrides
from abreast.trainer.trainer import Trainer

_RECORD = "finetune.json"


def finetune(
    trainer: Trainer,
    task: Task,
    data: TextData,
    settings: Mapping[str, Any],
    *,
    adapter: bool,
    base_dtype: bool = False,
    best: bool = False,
) -> None:
    """`settings` are those that a resumed job must not change. The folder is the Trainer's `default_root_dir`."""
    out = Path(trainer.default_root_dir)
    if not local_job.is_replaying_script() and clusters.detect() is None:
        # A mistake in a file then shows before any rank is started.
        data.prepare_data()
    with trainer.one_rank_first(on_each_node=True):
        data.prepare_data()
    with trainer.communicator("finetune") as comm:
        comm.on_first_rank(lambda: _require_same_job(out, {**settings, "the tokenised data": data.summary["digest"]}))
    trainer.run_config.how_to_resume = "run the command again to resume"
    try:
        trainer.fit(task, data, ckpt_path="last")
    except CheckpointError as error:
        raise CheckpointError(str(error).replace(WEIGHTS_ONLY, "Or choose another --out.")) from error
    metrics = {name: value for name, value in trainer.callback_metrics.items() if name.startswith("val_")}
    steps = trainer.global_step
    if best:
        metrics = trainer.validate(task, data, ckpt_path="best")[0]
    # Export first, so that a failure in scoring does not lose the model.
    task.export(out / "model", adapter=adapter, base_dtype=base_dtype)
    metrics = metrics or trainer.validate(task, data)[0]
    predicts = overrides(task, "predict_step")
    predictions = [each for batch in trainer.predict(task, data) for each in batch] if predicts else None
    if not trainer.is_global_zero:
        return
    if predictions is not None:
        rows = list(data.validation_rows())
        metrics |= task.score(predictions, rows)
        lines = (
            json.dumps(row | {"prediction": each}, ensure_ascii=False)
            for row, each in zip(rows, predictions, strict=True)
        )
        Folder.at(out).replace("predictions.jsonl", (f"{line}\n".encode() for line in lines))
    if task.can_pack:
        metrics["val_perplexity"] = math.exp(min(700, metrics["val_loss"]))
    # JSON has no NaN.
    figures = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    content = figures | {"steps": steps, "data": data.summary["counts"], "tokens": data.summary["tokens"]}
    Folder.at(out).replace("metrics.json", [json.dumps(content, indent=2).encode(), b"\n"])
    print(f"The model is in {out / 'model'}: {', '.join(f'{name} {value:.4f}' for name, value in metrics.items())}.")


def _require_same_job(out: Path, settings: dict[str, Any]) -> None:
    folder = Folder.at(out)
    try:
        names = folder.sizes()
        if _RECORD in names and ("model" in names or any(map(runs.checkpoints_in, runs.runs_under(folder)))):
            before = json.loads(folder.read(_RECORD))
            if changed := [name for name, value in settings.items() if before.get(name, value) != value]:
                changes = (
                    n if " " in n else f"{n} (it was {before[n]!r}, and is now {settings[n]!r})" for n in changed
                )
                raise ConfigurationError(
                    f"{out} holds a job that differs from this one in {listed(changes)}, so it cannot be resumed. "
                    "Choose another --out, or remove that folder."
                )
        elif _RECORD not in names and (taken := names.keys() & {"model", "runs", "metrics.json"}):
            raise ConfigurationError(f"{out} holds {listed(sorted(taken))} of another job. Choose another --out.")
        folder.make()
        folder.replace(_RECORD, [json.dumps(settings, indent=2).encode(), b"\n"])
    except OSError as error:
        raise ConfigurationError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
