"""One report from what each rank says of itself."""

from dataclasses import dataclass

from abreast.distributed.watchdog.stacks import StackSample


@dataclass(frozen=True)
class Answer:
    seconds: float
    step: int
    sample: StackSample


def all_idle(answers: dict[int, Answer], timeout: float) -> bool:
    # A rank that has yet to time out is given a little less, since all stopped within a step of each other.
    return all(answer.seconds >= timeout / 2 and answer.sample.long_task is None for answer in answers.values())


def summary(answers: dict[int, Answer], size: int) -> str:
    silent = [rank for rank in range(size) if rank not in answers]
    parts = [f"{_ranks(silent, 'does', 'do')} not answer (frozen, or not in this Trainer call)"] if silent else []
    groups: dict[tuple[bool, str], list[int]] = {}
    for rank, answer in sorted(answers.items()):
        groups.setdefault((answer.sample.waits, answer.sample.place), []).append(rank)
    told = False
    for (waits, place), ranks in sorted(groups.items(), key=lambda group: group[0][0]):
        first = answers[ranks[0]]
        when = "" if waits and told else f" for {first.seconds:.0f} s at step {first.step}"
        verbs = (
            ("waits", "wait")
            if waits and told
            else ("has waited", "have waited")
            if waits
            else ("has been", "have been")
        )
        parts.append(f"{_ranks(ranks, *verbs)} {place}{when}")
        told = True
    return "; ".join(parts)


def full_report(answers: dict[int, Answer], size: int, timeout: float, departure: str | None = None) -> str:
    stacks: dict[str, list[int]] = {}
    for rank, answer in sorted(answers.items()):
        stacks.setdefault(answer.sample.stack, []).append(rank)
    shown = "".join(f"\nThe stack of {_ranks(ranks, '', '').rstrip()}:\n{stack}" for stack, ranks in stacks.items())
    if departure is None:
        why = f"Nothing has moved within hang_timeout={timeout:g} s; raise that if this is only slow."
    else:
        why = f"The script has gone on after an error, and the other ranks cannot: {departure}"
    return f"The job is stuck: {summary(answers, size)}. {why}\n{shown}"


def _ranks(ranks: list[int], singular: str, plural: str) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} {singular}"
    *most, last = [*map(str, ranks[:8]), *([f"{len(ranks) - 8} more"] if len(ranks) > 8 else [])]
    return f"ranks {', '.join(most)} and {last} {plural}"
