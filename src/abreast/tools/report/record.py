"""Reading a run's folder, which may be that of a run that is live or was killed."""

import contextlib
import csv
import io
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder, reason
from abreast.checkpoint.format.manifest import read_manifest
from abreast.errors import CheckpointError, ConfigurationError, listed
from abreast.session.output.loggers import EVENTS

KINDS = ("data", "compute", "waiting")
# A rank is a straggler if it works this much longer than the others do, and they wait for this share of their time.
_SLOWER, _NOTICEABLE = 1.25, 0.1
_STARVED = 0.25


def records_in(given: str) -> list["Record"]:
    folder = Folder.at(given)
    try:
        names = folder.sizes()
        is_a_run = bool(names.keys() & {runs.RECORD, "metrics.jsonl", "metrics.csv"})
        found = [folder] if is_a_run else runs.runs_under(folder.parent if folder.name == "runs" else folder)
    except OSError as error:
        raise ConfigurationError(f"Cannot read {given}: {reason(error)}.") from None
    if not found:
        raise ConfigurationError(f"There is no run in {given}. Name a folder such as runs/run-001.")
    return [
        Record(given.rstrip("/") if is_a_run else f"{given.rstrip('/')}/{run.name}".removeprefix("./"), run)
        for run in found
    ]


@dataclass
class Record:
    name: str
    folder: Folder

    @cached_property
    def settings(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(self._text("settings.json")))
        return {}

    @cached_property
    def events(self) -> list[dict[str, Any]]:
        return [event for event in self._lines(EVENTS) if {"event", "step", "time"} <= event.keys()]

    def curves(self) -> dict[tuple[str, str], list[tuple[int, float]]]:
        """By name and span."""
        rows = list(self._lines("metrics.jsonl")) or [
            {
                "step": row.pop("step", None),
                "span": row.pop("span", None),
                "epoch": row.pop("epoch", None),
                "metrics": row,
            }
            for row in csv.DictReader(io.StringIO(self._text("metrics.csv"), newline=""))
        ]
        curves: dict[tuple[str, str], list[tuple[int, float]]] = {}
        for row in rows:
            for name, value in row.get("metrics", {}).items():
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    point = int(row["step"]), float(value)
                    curves.setdefault((name, row["span"]), []).append(point)
        return curves

    def checkpoints(self) -> Iterator[list[str]]:
        for folder in runs.checkpoints_in(self.folder):
            try:
                manifest = read_manifest(folder)
            except CheckpointError as error:
                yield [folder.name, "", "", str(error)]
                continue
            size = sum(entry["bytes"] for entry in manifest["files"].values())
            scores = [f"{c['monitor']} {c['score']:.4g}" for c in manifest["kept_for"] if c["score"] is not None]
            notes = [*scores, *([] if manifest["finite"] else ["the weights are not finite"])]
            yield [folder.name, manifest["created"], f"{size / 1e6:,.1f} MB", ", ".join(notes)]

    def history(self) -> Iterator[list[str]]:
        """Starts, ends and dropped updates."""
        is_running, starts = False, 0
        for event in self.events:
            if event["event"] == "start":
                how = "Restarted after an end without a word" if is_running else "Restarted" if starts else "Started"
                text = f"{how}: {event.get('strategy')} on {event.get('world_size')} rank(s)"
                is_running, starts = True, starts + 1
            elif event["event"] == "end":
                is_running, text = False, f"Ended by {event['cause']}" if event.get("cause") else "Finished"
            elif event["event"] == "dropped":
                text = f"Skipped a step whose gradient is non-finite: {event.get('cause')}"
            else:
                continue
            yield [event["time"], str(event["step"]), text]

    def times(self) -> list[dict[str, float]]:
        """Each rank's seconds, since the number of ranks last changed."""
        totals: list[dict[str, float]] = []
        for ranks in (event["ranks"] for event in self.events if event["event"] == "times"):
            totals = totals if len(totals) == len(ranks) else [dict.fromkeys(KINDS, 0.0) for _ in ranks]
            totals = [
                {kind: total[kind] + own[kind] for kind in KINDS} for total, own in zip(totals, ranks, strict=True)
            ]
        return totals

    def _text(self, name: str) -> str:
        try:
            return self.folder.read(name).decode("utf-8-sig", "replace")
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise ConfigurationError(f"Cannot read {self.folder}/{name}: {reason(error)}.") from None

    def _lines(self, name: str) -> Iterator[dict[str, Any]]:
        for line in self._text(name).split("\n"):
            with contextlib.suppress(ValueError, TypeError):
                yield dict(json.loads(line))


def findings(times: list[dict[str, float]]) -> list[str]:
    totals = [sum(own.values()) or 1.0 for own in times]
    found = []
    if starved := [rank for rank, own in enumerate(times) if own["data"] > _STARVED * totals[rank]]:
        share = max(times[rank]["data"] / totals[rank] for rank in starved)
        found.append(
            f"The loader starves rank {listed(starved)}: up to {share:.0%} of the time goes to waiting for data. "
            "Give it more num_workers."
        )
    slowest = max(range(len(times)), key=lambda rank: times[rank]["compute"])
    if others := [own for rank, own in enumerate(times) if rank != slowest]:
        usual, lead = statistics.median(own["compute"] for own in others), times[slowest]["compute"]
        if lead > _SLOWER * usual and lead - usual > _NOTICEABLE * totals[slowest]:
            found.append(
                f"Rank {slowest} is a straggler: it computes for {lead:.1f} s against the others' {usual:.1f} s, "
                "and they wait for it. Check its device, and that the micro-batches of an update divide evenly."
            )
    return found or ["No rank lags behind, and the loader keeps up."]
