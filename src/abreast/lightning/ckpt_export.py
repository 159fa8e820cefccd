"""One of Abreast's checkpoints in the form of Lightning's."""

import io
from typing import Any

import torch

from abreast.checkpoint.folder import Folder, reason
from abreast.checkpoint.format.manifest import weights_for_use
from abreast.checkpoint.reader import Checkpoint
from abreast.errors import CheckpointError
from abreast.lightning.references import resolved
from abreast.lightning.state_dict_edits import apply_edits
from abreast.session.checkpointing.portable import numbered

# The Lightning whose behaviour the tests compare with.
VERSION = "2.6.6"
HYPERPARAMETERS = "hyper_parameters", "datamodule_hyper_parameters"


def weights_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """All of them, whatever hooks have removed."""
    if checkpoint.base_weights:
        raise CheckpointError(
            f"{checkpoint.folder} lacks its base model's weights. `abreast export` writes a .ckpt file with them."
        )
    return dict(checkpoint.decode(weights_for_use(checkpoint.manifest)))


def model_part(checkpoint: Checkpoint, weights: dict[str, Any], *, trusted: bool = False) -> dict[str, Any]:
    """What it takes to build and load the model and the data module."""
    manifest = checkpoint.manifest
    content: dict[str, Any] = checkpoint.decode(manifest.get("user", {}) | manifest.get("arguments", {}))
    apply_edits(content, weights)
    content |= {key: resolved(content[key], trusted=trusted) for key in HYPERPARAMETERS if key in content}
    if state := checkpoint.decode(manifest.get("datamodule", {})):
        # Lightning looks under the class's name.
        content |= dict.fromkeys(("datamodule", content.get("datamodule_class", "datamodule")), state)
    return content | {"pytorch-lightning_version": VERSION}


def training_part(checkpoint: Checkpoint) -> dict[str, Any]:
    """What Lightning needs to resume. Callbacks start afresh there, since their state has another form."""
    manifest = checkpoint.manifest
    if "optimizers" not in manifest:
        return {}
    loops: dict[str, Any] = {name: {} for name in ("validate_loop", "test_loop", "predict_loop")}
    return {
        "optimizer_states": [numbered(checkpoint.decode(entry), {}) for entry in manifest["optimizers"]],
        "lr_schedulers": [checkpoint.decode(entry["state"]) for entry in manifest["schedulers"]],
        "loops": loops | {"fit_loop": _progress(checkpoint)},
    }


def write_ckpt(checkpoint: Checkpoint, target: Folder) -> dict[str, Any]:
    """Write the file `target`, and return its content."""
    content, buffer = model_part(checkpoint, weights_of(checkpoint)) | training_part(checkpoint), io.BytesIO()
    torch.save(content, buffer)
    try:
        target.parent.make()
        target.parent.replace(target.name, [buffer.getbuffer()])
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {reason(error)}.") from None
    return content


def _progress(checkpoint: Checkpoint) -> dict[str, Any]:
    manifest = checkpoint.manifest
    step, epoch, size = manifest["step"], manifest["epoch"], manifest["settings"]["update_size"]
    updates = manifest["ranks"][0]["data"]["updates"]

    def counts(total: int, current: int, *names: str) -> dict[str, Any]:
        names = "ready", "completed", *names
        return {"total": dict.fromkeys(names, total), "current": dict.fromkeys(names, current)}

    epochs = counts(epoch, epoch, "started", "processed")
    for each in epochs.values() if updates else ():
        each.update(ready=epoch + 1, started=epoch + 1)
    batches = counts(step * size, updates * size, "started", "processed") | {"is_last_batch": False}
    optimizer = {"step": counts(step, updates), "zero_grad": counts(step, updates, "started")}
    return {
        "epoch_progress": epochs,
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.batch_progress": batches,
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
        "epoch_loop.manual_optimization.optim_step_progress": counts(step, updates),
    }
