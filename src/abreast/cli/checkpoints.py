"""`abreast inspect` and `abreast export`."""

import math
from typing import Any

import torch

from abreast.checkpoint import runs
from abreast.checkpoint.choice import find_run, open_meant
from abreast.checkpoint.export import export_weights
from abreast.checkpoint.folder import Folder, reason
from abreast.checkpoint.format import tree
from abreast.checkpoint.format.manifest import DamagedError, damage_in, read_manifest
from abreast.checkpoint.reader import Checkpoint
from abreast.cli.parser import Parser
from abreast.distributed.local import LocalCommunicator
from abreast.errors import CheckpointError, ConfigurationError, listed, warn
from abreast.session.output.terminal import warnings_shown_once
from abreast.strategies.memory import in_words

_WHICH = "A checkpoint's folder, a run's folder, 'last' or 'best'."


def run_inspect(summary: str, arguments: list[str]) -> None:
    parser = Parser("inspect", summary)
    parser.add_argument("checkpoint", help=f"{_WHICH} A run's folder checks all of its checkpoints.")
    parser.add_argument("--tensors", action="store_true", help="List the model's tensors too.")
    options = parser.parse_args(arguments)
    run, named = find_run(options.checkpoint, Folder.at("."), None)
    if named is None and run is not None and options.checkpoint not in ("last", "best"):
        folders = runs.checkpoints_in(run)
    else:
        folders = [named or _open(options.checkpoint).folder]
    if not folders:
        raise CheckpointError(f"{run} has no checkpoint.")
    verdicts = [_inspect(folder, options.tensors) for folder in folders]
    if not all(verdicts):
        raise SystemExit(1)


def run_export(summary: str, arguments: list[str]) -> None:
    parser = Parser("export", summary)
    parser.add_argument("checkpoint", help=_WHICH)
    parser.add_argument("out", help="A .safetensors file, a folder for model.safetensors, or a .ckpt for Lightning.")
    parser.add_argument("--prefix", default="", help="Only the weights of this layer, such as 'net', named as in it.")
    parser.add_argument("--force", action="store_true", help="Replace the file if it exists.")
    options = parser.parse_args(arguments)
    target = Folder.at(options.out)
    is_for_lightning = target.name.endswith(".ckpt")
    if is_for_lightning and options.prefix:
        raise ConfigurationError("A .ckpt file holds the whole run. For --prefix, export to a .safetensors file.")
    target = target if is_for_lightning or target.name.endswith(".safetensors") else target / "model.safetensors"
    with warnings_shown_once(LocalCommunicator(torch.device("cpu")), shown=True):
        checkpoint = _open(options.checkpoint)
        try:
            taken = target.name in target.parent.sizes()
        except OSError as error:
            raise CheckpointError(f"Cannot write {target}: {reason(error)}.") from None
        if target.parent == checkpoint.folder:
            raise CheckpointError(f"{checkpoint.folder} is the checkpoint's own folder. Export to another.")
        if taken and not options.force:
            raise CheckpointError(f"{target} exists. Choose another path, or pass --force.")
        if checkpoint.base_weights:
            from abreast.recipes.base_checkpoint import WithBase

            checkpoint = WithBase(checkpoint)
        count = (
            _export_ckpt(checkpoint, target) if is_for_lightning else export_weights(checkpoint, target, options.prefix)
        )
    print(f"Wrote {count} tensors from {checkpoint.folder} to {target}.")


def _export_ckpt(checkpoint: Checkpoint, target: Folder) -> int:
    from abreast.lightning.ckpt_export import write_ckpt
    from abreast.lightning.hyperparameters import LEFT_OUT

    content = write_ckpt(checkpoint, target)
    if lost := content.get(LEFT_OUT):
        warn(f"{target.name} lacks the hyperparameters {listed(lost)}. Pass them to load_from_checkpoint.")
    return len(content["state_dict"])


def _open(given: str) -> Checkpoint:
    return open_meant(given, Folder.at("."), None, LocalCommunicator(torch.device("cpu")), lambda _: True)


def _inspect(folder: Folder, with_tensors: bool) -> bool:
    try:
        manifest = read_manifest(folder)
        damage = damage_in(folder, manifest)
    except DamagedError as error:
        print(f"{folder}\n  DAMAGED: {error}")
        return False
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {reason(error)}.") from None
    print(folder)
    for label, text in _description(manifest).items():
        print(f"  {label:<11}{_printable(text)}")
    for name, node in manifest["model"].items() if with_tensors else ():
        if (key := tree.key_of(node)) is not None:
            entry = manifest["tensors"][key]
            print(f"    {_printable(name)}  {entry['dtype']} {tuple(entry['shape'])}")
    print("\n".join(f"  DAMAGED: {problem}" for problem in damage) or "  intact: every checksum matches")
    return not damage


def _description(manifest: dict[str, Any]) -> dict[str, str]:
    keys = {key for node in manifest["model"].values() for key in tree.keys_in(node)}
    values = sum(math.prod(manifest["tensors"][key]["shape"]) for key in keys)
    size = sum(entry["bytes"] for entry in manifest["files"].values())
    lines = {
        "saved": f"{manifest['created']}, format {manifest['version']}, torch {manifest['torch']}",
        "files": f"{len(manifest['files'])}, {in_words(size)}",
        "model": f"{manifest['module']}, {values:,} values" + ("" if manifest["finite"] else ", NOT FINITE"),
    }
    if base := manifest.get("base"):
        lines["base"] = f"{base['source']['name']}, for {len(base['weights'])} frozen tensors"
    if exact := manifest.get("exact"):
        lines |= {"digest": exact["digest"], "exact on": f"{exact['hardware']}, {exact['threads']} thread(s)"}
    if "settings" not in manifest:
        return lines
    settings, metrics = manifest["settings"], manifest["metrics"]
    batch = f"{settings['update_size']} micro-batch(es) a step" + (f" of {n}" if (n := settings["batch_size"]) else "")
    within = manifest["ranks"][0]["data"]["updates"]
    lines |= {
        "position": f"step {manifest['step']}, epoch {manifest['epoch']} after {within} of its steps",
        "run": f"{settings['strategy']} on {settings['world_size']} rank(s), {settings['precision']}",
        "data": f"{batch}, seed {settings['seed']}",
        "optimizers": ", ".join(entry["class"] for entry in manifest["optimizers"] + manifest["schedulers"]),
        "callbacks": ", ".join(manifest["callbacks"]),
        "metrics": ", ".join(f"{name} {value:.6g}" for name, value in tree.decode(metrics, {}).items()),
    }
    return {label: text for label, text in lines.items() if text}


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
