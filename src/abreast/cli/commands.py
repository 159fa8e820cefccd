"""`abreast fit`, `validate`, `test`, `predict` and `plan`: from settings to objects."""

import argparse
import io
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from jsonargparse import ArgumentParser, Namespace

from abreast import strategies
from abreast.checkpoint.choice import seed_of
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.runs import new_run
from abreast.cli.config import with_files_read
from abreast.cli.errors import explain
from abreast.cli.plan import add_plan_arguments, print_plan
from abreast.errors import ConfigurationError
from abreast.loggers import Logger
from abreast.loggers.base import Span
from abreast.trainer.datamodule import DataModule
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer
from abreast.utils.randomness import Seeds


class _ConfigWriter(Logger):
    """Saves the resolved settings as soon as the run has a folder."""

    def __init__(self, text: str) -> None:
        self.text = text

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:
        (folder / "config.yaml").write_text(self.text, encoding="utf-8")

    def log_metrics(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        pass


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    # As under `python -m`, so that `--model my_file.MyModule` finds my_file.py.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    parser = _parser(command, summary)
    config = parse(parser, arguments)
    if command == "plan":
        print_plan(config, partial(build, parser, config, "model"), partial(build, parser, config, "data"))
        return
    trainer = _trainer_for(parser, config)
    if config.trainer.seed is None and config.ckpt_path is not None and not config.get("weights_only"):
        # The data is about to be made under it.
        trainer.seed = seed_of(config.ckpt_path, Folder.at(trainer.default_root_dir))
    trainer.connect()
    assert trainer.seed is not None
    config.trainer.seed = trainer.seed
    # Unlike a script's, this model and this data are made after the seed is known.
    Seeds(trainer.seed, "command").apply("model")
    model: Module = build(parser, config, "model")
    Seeds(trainer.seed, "command").apply("data")
    data: DataModule | None = build(parser, config, "data")
    if command != "fit" and config.ckpt_path is None and trainer.is_global_zero:
        print("abreast: no --ckpt_path is given, so the model runs as its class builds it.", file=sys.stderr)
    options = {name: config.pop(name) for name in ("ckpt_path", "weights_only") if name in config}
    writer = _ConfigWriter(parser.dump(config))
    if command == "predict":
        _predict(trainer, partial(trainer.predict, model, data, **options), writer.text)
        return
    trainer.loggers.append(writer)
    getattr(trainer, command)(model, data, **options)


def _trainer_for(parser: ArgumentParser, config: Namespace) -> Trainer:
    lightning = sys.modules.get("abreast.lightning")
    if lightning is None or not issubclass(pkgutil.resolve_name(config.model.class_path), lightning.LightningModule):
        return cast(Trainer, build(parser, config, "trainer"))
    if config.get("weights_only"):
        raise ConfigurationError("--weights_only is not for a LightningModule. Use its load_from_checkpoint.")
    options = vars(parser.instantiate(Namespace(trainer=config.clone().trainer), instantiate_groups=False).trainer)
    return cast(Trainer, lightning.Trainer(**{name: value for name, value in options.items() if value is not None}))


def _predict(trainer: Trainer, predict: Callable[[], Any], settings: str) -> None:
    # First, so that a folder which cannot be written costs no work.
    folder = new_run(Folder.at(trainer.default_root_dir)) if trainer.is_global_zero else None
    if folder is not None:
        folder.write("config.yaml", [settings.encode()])
    outputs = predict()
    if folder is not None:
        torch.save(outputs, content := io.BytesIO())
        folder.write("predictions.pt", [content.getbuffer()])
        print(f"Predictions are in {folder}/predictions.pt.")


def _parser(command: str, summary: str) -> ArgumentParser:
    parser = ArgumentParser(
        prog=f"abreast {command}", description=f"{summary}.", exit_on_error=False, allow_abbrev=False
    )
    parser.add_argument("-c", "--config", action="config", help="A YAML file. Later files and flags override it.")
    if command == "plan":
        add_plan_arguments(parser)
    else:
        which = "A checkpoint's folder, its run's folder, 'last' or 'best'"
        parser.add_argument(
            "--ckpt_path", type=str | None, help=f"{which}, to {'resume' if command == 'fit' else 'load'}."
        )
    if command == "fit":
        parser.add_argument("--weights_only", type=bool, default=False, help="Start a new run from its weights.")
        parser.epilog = "With --max-restarts N, or another option of `abreast run`, it runs under that command."
    # The parser finds a strategy class by its bare name only if it has been imported.
    for name in strategies.__all__:
        getattr(strategies, name)
    parser.add_subclass_arguments(Module, "model", required=True)
    parser.add_subclass_arguments(DataModule, "data")
    parser.add_class_arguments(Trainer, "trainer")
    return parser


def parse(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    return _parse(parser, with_files_read(arguments))


def _parse(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    try:
        return parser.parse_args(arguments)
    except argparse.ArgumentError as error:
        # Once a model has imported abreast.lightning, two classes have some names. A bare one means the core's.
        twice = re.search(r"Multiple subclasses with name (\w+)\..*?(abreast\.(?!lightning)[\w.]*\1)", str(error))
        if twice and (plain := [re.sub(rf"(?<![\w.]){twice[1]}\b", twice[2], each) for each in arguments]) != arguments:
            return _parse(parser, plain)
        keys = ["model", "data", *parser.get_defaults().keys()]
        raise ConfigurationError(explain(str(error), dict.fromkeys(keys))) from None


def build(parser: ArgumentParser, config: Namespace, key: str) -> Any:
    part = Namespace()
    part[key] = config.clone().get(key)
    return parser.instantiate(part, instantiate_groups=key == "trainer")[key]
