"""`make bench`: Abreast beside plain loops and its peers. Name parts to run only those."""

import argparse
import json
import statistics
from importlib.util import find_spec

import chart
import network
import starting
from jobs import ROOT, ratios, run_job, shown

CHART = ROOT / "build/speed.svg"
RACES = {
    "steps": [(work, "all", ranks, "peers") for work in ("mlp", "transformer") for ranks in (1, 2)],
    "dataset": [("mlp, from a dataset class", "tuned", 1, None)],
    "session": [
        *((work, "session", ranks, None) for work in ("mlp", "transformer") for ranks in (1, 2)),
        ("transformer, briefly", "session, fsdp", 2, None),
    ],
    "replaced": [
        (work, f"replacing {library}", ranks, "peers")
        for library in ("Lightning", "transformers")
        for work in ("mlp", "transformer")
        for ranks in (1, 2)
    ],
    "exact": [
        (work, f"exact, {strategy}, {count} a rank", ranks, None)
        for strategy, ranks in (("single", 1), ("ddp", 2), ("ddp_sharded", 2), ("fsdp", 2))
        for work, count in (("transformer", 1), ("transformer, accumulating", 4))
    ],
    "branching": [("branching", "loops", 2, None)],
    "engines": [
        ("transformer, briefly", "fsdp", 2, None),
        *(("transformer, briefly", f"deepspeed_stage_{stage}", 2, "deepspeed-horovod") for stage in (1, 2, 3)),
        ("transformer, briefly", "horovod", 2, "deepspeed-horovod"),
    ],
    "xla": [("transformer, in long turns", "xla", 1, "xla")],
}
PARTS = [*RACES, "latency", "tuning", "starting", "costs"]
# Of what the first contender has gained on a held-out batch.
SAME_LEARNING = 0.02


def race(work, field, ranks, environment, rounds, hosts=None):
    result = run_job("race.py", work, field, rounds, ranks=ranks, environment=environment, hosts=hosts)
    untrained, first, *others = result["losses"].values()
    assert first < untrained and all(abs(loss - first) < SAME_LEARNING * (untrained - first) for loss in others), result
    measure = next(iter(result["seconds"].values()))
    summary = {name: ratios(seconds, measure) for name, seconds in result["seconds"].items()}
    print(f"\n{work}, {field}, {ranks} rank(s): {1000 * statistics.median(measure):.3g} ms a step")
    for name, seconds in result["seconds"].items():
        flops = f"  MFU {result['at_peak'] / statistics.median(seconds):.2f}" if result["at_peak"] else ""
        print(f"  {name:<16}{shown(summary[name])}  held-out loss {result['losses'][name]:.5f}{flops}", flush=True)
    for name, each in (result["to_reference"] or {}).items():
        print(f"  {name} to the tuned loop: {statistics.median(each):.3f} ({min(each):.3f}–{max(each):.3f})")
    if {"Abreast", "by hand, fused"} < summary.keys() and not result["to_reference"]:
        print(
            f"  Abreast to the fused one: {shown(ratios(*map(result['seconds'].get, ('Abreast', 'by hand, fused'))))}"
        )
    return summary


def latency(rounds):
    with network.two_hosts(1) as hosts:
        for name, link in ("On loopback", None), ("With 1 ms each way", hosts):
            print(f"\n{name}:")
            for field in "fsdp, fused", "ddp, tuned":
                race("32 blocks", field, 2, None, rounds, link)


def tuning(rounds):
    result = run_job("tuning.py", rounds, ranks=2, environment="peers")
    print("\ndistilgpt2, 2 ranks: real tokens a second")
    for grouped, speeds in result.items():
        medians = ", ".join(f"{name} {statistics.median(each):.0f}" for name, each in speeds["speed"].items())
        ours, *others = speeds["speed"].values()
        print(f"  {grouped}: {medians}; ratios {[shown(ratios(ours, each)) for each in others]}; {speeds['loss']}")
    print("\nA vocabulary of 150,000 and 2,048 tokens a row, in one process")
    for library in "abreast", "transformers", "trl":
        print(f"  {library}: {run_job('long_rows.py', library, environment='peers')}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}, and gpu.")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for part in options.parts or PARTS:
        if part in RACES:
            found = {
                f"{each[0]}, {each[2]} rank{'s' * (each[2] > 1)}": race(*each, options.rounds) for each in RACES[part]
            }
            if part == "steps":
                CHART.parent.mkdir(exist_ok=True)
                CHART.write_text(chart.drawn(found), encoding="utf-8")
        elif part == "gpu":
            # It installs nothing, since a machine with a GPU may reach no network.
            has_peers = all(map(find_spec, ("lightning", "transformers", "accelerate")))
            for work in "transformer, on a GPU", "gpt":
                race(work, "all" if has_peers else "loops", 1, None, options.rounds)
        elif part == "latency":
            latency(options.rounds)
        elif part == "tuning":
            tuning(options.rounds)
        elif part == "starting":
            starting.measure(options.rounds)
        elif part == "costs":
            print(json.dumps(run_job("costs.py") | run_job("costs.py", ranks=2), indent=2))
        else:
            parser.error(f"There is no part {part!r}.")


if __name__ == "__main__":
    main()
