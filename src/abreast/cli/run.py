"""`abreast run`: a script under an agent that starts it again when a rank or a node is lost."""

import argparse
import contextlib
import itertools
import os
import re
import socket
import sys
from collections.abc import Container
from typing import TYPE_CHECKING, NoReturn

from abreast.cli.parser import Parser, count
from abreast.errors import ConfigurationError, require_choice
from abreast.launch import clusters

if TYPE_CHECKING:
    from abreast.launch.agent import Nodes

_RENDEZVOUS_OPTIONS = (
    *("join_timeout", "last_call_timeout", "close_timeout", "heartbeat_timeout", "read_timeout"),
    *("keep_alive_interval", "keep_alive_max_attempt", "is_host"),
)


def run_script(summary: str, arguments: list[str]) -> NoReturn:
    parser = Parser("run", summary)
    _add_options(parser)
    parser.add_argument(
        "--replace-trainer",
        action="store_true",
        help="Run the script's Lightning, transformers or TRL Trainer on "
        "Abreast's loop. Then --trainer.NAME VALUE sets any Trainer argument, and --ckpt_path what to resume.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="The script is a module, as in `python -m`.")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="The script's own.")
    flags, arguments = split_trainer_flags(parser, arguments)
    options = parser.parse_args(arguments)
    if flags and not options.replace_trainer:
        raise ConfigurationError(f"{flags[0].partition('=')[0]} is for --replace-trainer. Add that, or leave it out.")
    if not options.is_module and not os.path.exists(options.script):
        raise ConfigurationError(f"There is no script {options.script}. For a module, use -m.")
    command = [*(["-m"] if options.is_module else []), options.script, *options.arguments]
    _launch(options, _replacing(flags, command) if options.replace_trainer else command)


def split_trainer_flags(
    parser: Parser, arguments: list[str], until: Container[str] = ()
) -> tuple[list[str], list[str]]:
    """The options for `replace_trainer` that come before the script, as `--name=value`, and all other arguments."""
    flags, rest, remaining = [], [], iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name.startswith("--trainer.") or name == "--ckpt_path":
            if not equals and (value := next(remaining, "--")).startswith("--"):
                raise ConfigurationError(f"{name} needs a value.")
            flags.append(f"{name}={value}")
        elif argument.startswith("-") and name not in until:
            rest += [argument, *itertools.islice(remaining, int(parser.takes_value(argument)))]
        else:
            rest += [argument, *remaining]
    return flags, rest


def _replacing(flags: list[str], command: list[str]) -> list[str]:
    from abreast.integrations.script import command_for, replacement_from

    # Here, so that a mistake is reported once, and before the script has loaded its data.
    replacement_from(flags).check()
    return command_for(flags, command)


def restart_if_asked(command: str, arguments: list[str]) -> None:
    """Another command runs under the agent if it is given any of the agent's options."""
    parser = Parser(command, "", add_help=False)
    _add_options(parser)
    options, rest = parser.parse_known_args(arguments)
    if len(rest) < len(arguments):
        _launch(options, ["-m", "abreast", command, *rest])


def _add_options(parser: Parser) -> None:
    def add(name: str, meaning: str, **options: object) -> None:
        # torchrun's spellings, and the variables that Kubeflow sets for it.
        default = os.environ.get(f"PET_{name.replace('-', '_').upper()}", options.pop("default", None))
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        parser.add_argument(*flags, default=default, help=meaning, **options)

    add("max-restarts", "How often this node starts its ranks again (3).", type=count, default=3, metavar="N")
    add("nproc-per-node", "The ranks on this node. On one node the script's `devices` decides; else one for each GPU.")
    add("nnodes", "The number of nodes, or MIN:MAX to go on with those that remain.")
    add("rdzv-endpoint", "HOST[:PORT] of a node that stays, where the nodes meet. Known under Slurm and Kubeflow.")
    add("rdzv-id", "A name that tells apart jobs which meet at the same place.", default="abreast")
    add("rdzv-conf", f"KEY=VALUE,... for torch's rendezvous: {', '.join(_RENDEZVOUS_OPTIONS)}.", default="")
    add("local-addr", "The address at which other nodes reach this one.")


def _launch(options: argparse.Namespace, arguments: list[str]) -> NoReturn:
    cluster = clusters.detect(whole_nodes=True)
    if cluster is not None and cluster.job.ranks_here > 1:
        raise ConfigurationError(
            f"{cluster.name} has started {cluster.job.ranks_here} processes on this node, and the agent starts a "
            "node's ranks itself. Start one on each node, as with --ntasks-per-node=1."
        )
    nodes = _nodes(options, cluster)
    ranks = _ranks(options.nproc_per_node, on_one_node=nodes is None)
    from abreast.launch.agent import run_with_restarts

    sys.exit(run_with_restarts([sys.executable, "-u", *arguments], ranks, options.max_restarts, nodes))


def _ranks(asked: str | None, *, on_one_node: bool) -> int | None:
    if asked in (None, "auto", "gpu"):
        import torch

        return None if asked is None and on_one_node else torch.cuda.device_count() or 1
    if not asked.isdecimal() or not int(asked):
        raise ConfigurationError(f"--nproc-per-node must be a whole number of at least 1, or 'auto', not {asked!r}.")
    return int(asked)


def _nodes(options: argparse.Namespace, cluster: clusters.Cluster | None) -> "Nodes | None":
    asked = options.nnodes or str(cluster.job.num_nodes if cluster else 1)
    bounds = re.fullmatch(r"(\d+)(?::(\d+))?", asked)
    least, most = (int(bounds[1]), int(bounds[2] or bounds[1])) if bounds else (0, 0)
    if not 0 < least <= most:
        raise ConfigurationError(f"--nnodes must be a number such as 2, or a range such as 1:4, not {asked!r}.")
    if cluster is not None and not least <= cluster.job.num_nodes <= most:
        raise ConfigurationError(f"--nnodes is {asked}, but {cluster.name} has started {cluster.job.num_nodes} nodes.")
    if most == 1:
        if options.nnodes is None and (options.rdzv_endpoint or options.rdzv_conf or options.local_addr):
            raise ConfigurationError("The --rdzv options and --local-addr are for several nodes. Add --nnodes.")
        return None
    settings = {key: value for key, _, value in (pair.partition("=") for pair in options.rdzv_conf.split(",") if pair)}
    for key, value in settings.items():
        require_choice("--rdzv-conf key", key, _RENDEZVOUS_OPTIONS)
        if not value.isdecimal():
            raise ConfigurationError(f"--rdzv-conf {key} must be a whole number, not {value!r}.")
    endpoint = options.rdzv_endpoint
    if endpoint is None and cluster is not None and cluster.host is not None:
        endpoint = f"{cluster.host}:{cluster.port}"
        settings.setdefault("is_host", str(cluster.job.rank == 0))
    if endpoint is None:
        raise ConfigurationError("Several nodes need --rdzv-endpoint HOST:PORT, the same on each: a node that stays.")
    from abreast.distributed.interfaces import has_public_name, own_address_towards
    from abreast.launch.agent import Nodes

    address = options.local_addr
    with contextlib.suppress(OSError):
        # torch would give the others this host's name, which they may be unable to look up.
        host = endpoint.rpartition(":")[0] or endpoint
        own = own_address_towards(host)
        address = address or (host if own.startswith("127.") else own)
        is_here = own.startswith("127.") or own == socket.gethostbyname(host)
        # Where the endpoint is another of this host's names torch can tell, but only if it can look its own up.
        if is_here or not has_public_name():
            settings.setdefault("is_host", str(is_here))
    return Nodes(least, most, endpoint, options.rdzv_id, address, settings)
