"""`abreast finetune`: from flags to a task, its data and a Trainer."""

import inspect
import itertools
import json
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from abreast.callbacks import GradientNormMonitor, LearningRateMonitor, ModelCheckpoint
from abreast.cli.commands import build, parse
from abreast.errors import ConfigurationError, require_choice
from abreast.recipes import CausalLM, Classifier, Seq2Seq, TextData
from abreast.recipes.cache_key import weights_stamp
from abreast.recipes.job import finetune
from abreast.recipes.task import Task
from abreast.trainer.trainer import Trainer

_TASKS: dict[str, type[Task]] = {"causal-lm": CausalLM, "seq2seq": Seq2Seq, "classification": Classifier}
_SWITCHES = ("--packing", "--group_by_length", "--freeze_embeddings", "--save_base_weights")
_EPOCHS = 3
_SECONDS_BETWEEN_SAVES = 600
# These options may change on resume, since they do not affect training. The data is compared by its tokens.
_FREE_ON_RESUME = (
    "num_beams",
    "num_workers",
    "device_map",
    "offload_folder",
    "max_length",
    "encoding",
    "chat_template",
    "save_base_weights",
)


def run_finetune(summary: str, arguments: list[str]) -> None:
    name, *flags = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: abreast finetune {{{','.join(_TASKS)}}} --model NAME --train FILE --out FOLDER ...\n")
        print(f"{summary}. `abreast finetune TASK --help` lists a task's settings.")
        return
    require_choice("task", name, _TASKS)
    parser, of_task, of_data = _parser(name, summary)
    flags = _as_people_type(flags)
    config = parse(parser, flags)
    for key, value in _given_in(flags).items():
        # To YAML, a column such as "#1 String" is a comment.
        if key.endswith("_column") and config.get(key, "") is None and value != "null":
            config[key] = value
    task_options, data_options = ({key: config[key] for key in keys} for keys in (of_task, of_data))
    if config.preview is not None:
        task = _TASKS[name](config.model, **task_options)
        print(TextData(task, config.train, config.val, **data_options).preview(config.preview))
        return
    if config.out is None:
        raise ConfigurationError("--out is required: the folder for the model, its metrics and checkpoints.")
    if "://" in config.out:
        raise ConfigurationError("--out must be a folder on a disk, since `from_pretrained` reads the model there.")
    for given in config.train, config.val:
        if given is not None and Path(config.out).resolve().is_relative_to(Path(given).expanduser().resolve()):
            raise ConfigurationError(f"Cannot write to {config.out}: it would become part of the data in {given}.")
    if config.export == "adapter" and config.lora_rank is None:
        raise ConfigurationError("--export adapter needs --lora_rank, such as 8.")
    task = _TASKS[name](config.model, **task_options)
    data = TextData(task, config.train, config.val, cache_dir=f"{config.out}/tokens", **data_options)
    trainer = _trainer(parser, config)
    kept = {key: value for key, value in (task_options | data_options).items() if key not in _FREE_ON_RESUME}
    settings = {key: value for key, value in kept.items() if not key.endswith("_column")}
    settings |= {"task": name, "the model's weights": weights_stamp(task.model_name), "lr": task.lr}
    settings |= {"lora_alpha": task.lora_alpha, "gradient_clip_val": config.trainer.gradient_clip_val}
    finetune(
        trainer,
        task,
        data,
        settings,
        adapter=config.export == "adapter",
        base_dtype=config.export_dtype == "base",
        best=config.export_checkpoint == "best",
    )


def _as_people_type(flags: list[str]) -> list[str]:
    """Rewrite the flags so that a switch needs no value, and a list needs no brackets."""
    typed, rest = [], list(flags)
    while rest:
        name, equals, value = (flag := rest.pop(0)).partition("=")
        values = [value] * bool(equals) + list(itertools.takewhile(lambda each: not each.startswith("-"), rest))
        if name == "--lora_targets" and values and not values[0].startswith("[") and values != ["null"]:
            del rest[: len(values) - bool(equals)]
            flag = f"{name}={json.dumps(' '.join(values).replace(',', ' ').split())}"
        typed.append(f"{flag}=true" if flag in _SWITCHES and not values else flag)
    return typed


def _given_in(flags: list[str]) -> dict[str, str]:
    pairs = (
        flag.split("=", 1) if "=" in flag else (flag, after)
        for flag, after in zip(flags, [*flags[1:], ""], strict=False)
    )
    return {name.removeprefix("--"): value for name, value in pairs if name.startswith("--")}


def _parser(name: str, summary: str) -> tuple[ArgumentParser, list[str], list[str]]:
    task = _TASKS[name]
    parser = ArgumentParser(
        prog=f"abreast finetune {name}",
        description=f"{summary}. Run again, it resumes. It takes the options of `abreast run` too.",
        exit_on_error=False,
        allow_abbrev=False,
    )
    parser.add_argument("-c", "--config", action="config", help="A YAML file. Later files and flags override it.")
    parser.add_argument("--model", type=str, required=True, help="A name on the Hugging Face hub, or a folder.")
    parser.add_argument("--train", type=str, required=True, help="A file, a folder, or a data set's name on the hub.")
    parser.add_argument("--val", type=str, help="The same. By default, one row in 20 is held out, up to 1,000.")
    parser.add_argument("--out", type=str, help="The folder for the model, its metrics and checkpoints.")
    parser.add_argument("--export", choices=("merged", "adapter"), default="merged", help="What LoRA leaves in model/.")
    parser.add_argument(
        "--export_dtype", choices=("trained", "base"), default="trained", help="The weights' dtype in model/."
    )
    parser.add_argument(
        "--export_checkpoint", choices=("last", "best"), default="last", help="The best is by val_loss."
    )
    parser.add_argument(
        "--preview", type=int, help="Show this many rows as the model will see them, and train nothing."
    )
    parser.add_argument("--save_every_n_steps", type=int, help="Beside the checkpoint of every ten minutes.")
    roles = {f"{role}_column" for form in task.forms for role in form}
    others = {key for key in inspect.signature(TextData).parameters if key.endswith("_column") and key not in roles}
    skipped = {"task", "train", "val", "cache_dir", *others, *(() if task.can_pack else ["packing"])}
    of_data = parser.add_class_arguments(TextData, skip=skipped)
    of_task = parser.add_class_arguments(task, skip={"model"})
    parser.add_class_arguments(Trainer, "trainer", skip={"default_root_dir"})
    parser.set_defaults({"trainer.gradient_clip_val": 1.0, "trainer.seed": 0})
    return parser, of_task, of_data


def _trainer(parser: ArgumentParser, config: Any) -> Trainer:
    options = config.trainer
    if options.max_epochs is None and options.max_steps is None:
        options.max_epochs = _EPOCHS
    if options.enable_checkpointing is False and config.save_every_n_steps:
        raise ConfigurationError("--save_every_n_steps contradicts --trainer.enable_checkpointing false.")
    options.default_root_dir = config.out
    trainer: Trainer = build(parser, config, "trainer")
    is_default = "ModelCheckpoint" not in str(options.callbacks) and trainer.checkpoint_callback is not None
    if is_default:
        trainer.callbacks.pop()
    if is_default or config.save_every_n_steps:
        every = {"every_n_train_steps": config.save_every_n_steps, "train_time_interval": _SECONDS_BETWEEN_SAVES}
        trainer.callbacks.append(ModelCheckpoint(**every))
    if config.export_checkpoint == "best" and not any(
        getattr(each, "monitor", None) for each in trainer.callbacks if isinstance(each, ModelCheckpoint)
    ):
        if options.enable_checkpointing is False:
            raise ConfigurationError("--export_checkpoint best contradicts --trainer.enable_checkpointing false.")
        trainer.callbacks.append(ModelCheckpoint(monitor="val_loss"))
    monitors = LearningRateMonitor, GradientNormMonitor
    trainer.callbacks += [kind() for kind in monitors if not any(isinstance(each, kind) for each in trainer.callbacks)]
    return trainer
