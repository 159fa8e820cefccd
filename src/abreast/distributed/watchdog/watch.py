"""The watchdog's threads.

A hang cannot be diagnosed with collectives, since they are what hangs. So a rank that has made no progress for
`hang_timeout` starts a status poll in the job's store. Every rank's watchdog answers with where its main thread is,
and the rank that started the poll decides whether the job is stuck.
"""

import contextlib
import dataclasses
import json
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from abreast._compat.frames import frames_by_thread
from abreast.config import Topology
from abreast.distributed.store import departure_on, job_store
from abreast.distributed.watchdog.device import DeviceProbe
from abreast.distributed.watchdog.report import Answer, all_idle, full_report, summary
from abreast.distributed.watchdog.stacks import StackSample, sample_stack
from abreast.errors import LocalWarning, warn
from abreast.launch import failures, local_job
from abreast.launch.output import print_error
from abreast.utils.heartbeat import heartbeat
from abreast.utils.interrupt import Interrupter

_LONGEST_TICK = 5.0
# How long a lone process gets to unwind before it is interrupted again, if it still looks stuck.
_UNWIND_SECONDS = 60.0
# Code that has swallowed this many interrupts in one step would swallow all.
_MOST_INTERRUPTS = 3
# Status polls are numbered per process and not per call, so a call that only some ranks make upsets nothing.
_next_poll = 0


class Watchdog:
    def __init__(self, topology: Topology, device: torch.device, timeout: float, step: Callable[[], int]) -> None:
        self._probe = DeviceProbe(device)
        self._rank, self._size = topology.rank, topology.world_size
        self._timeout = timeout
        self._step = step
        self._tick = min(timeout / 8, _LONGEST_TICK)
        self._patience = 2 * self._tick + 2
        self._watched = threading.current_thread()
        self._stopped = threading.Event()
        self._beats, self._moved_at = heartbeat.beats, time.monotonic()
        self._store_answered_at = self._quiet_until = self._beaten_at = self._moved_at
        self._wants_poll = False
        self._warned_at_beat = -1
        # Set in a process that runs alone, before its main thread is interrupted.
        self.report: str | None = None
        self._interrupted_at_steps: list[int] = []
        self._interrupter = Interrupter() if self._size == 1 else None
        targets: list[Callable[[], None]] = [self._keep_time, *([self._answer_polls] if self._size > 1 else [])]
        self._threads = [threading.Thread(target=target, name="abreast-watchdog", daemon=True) for target in targets]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self._patience)
        if self._interrupter is not None:
            self._interrupter.close()
        heartbeat.hung = False

    def _keep_time(self) -> None:
        woke_at = time.monotonic()
        while not self._stopped.wait(self._tick):
            now = time.monotonic()
            # If this thread has overslept, the process was suspended, and may be about to go on.
            overslept, woke_at = now - woke_at > self._tick + max(1.0, self._timeout / 2), now
            if self.report is not None and self._step() != self._interrupted_at_steps[-1]:
                # The user's code has caught the interrupt, and training goes on.
                self.report, heartbeat.hung = None, False
            if overslept:
                self._store_answered_at = now
            if overslept or heartbeat.beats != self._beats:
                self._beats, self._moved_at, self._beaten_at = heartbeat.beats, now, now
                continue
            long_task = self._answer().sample.long_task
            # Not while compiling, which may capture a CUDA graph that the probe would spoil.
            if now - self._beaten_at >= self._timeout / 4 and long_task not in ("compiling", "in a debugger"):
                self._probe.send()
            if long_task is not None:
                self._moved_at = now
                if now - self._beaten_at >= self._timeout and long_task != "in a debugger":
                    self._warn_once(
                        f"Rank {self._rank} has been {long_task} for {self._timeout:g} s, and is waited for."
                    )
            elif now - self._moved_at >= self._timeout and now >= self._quiet_until:
                self._raise_alarm(now)

    def _raise_alarm(self, now: float) -> None:
        answers = {self._rank: self._answer()}
        if self._size == 1:
            if self._is_hung(answers):
                self._end_alone(full_report(answers, 1, self._timeout))
            return
        self._wants_poll = True
        if now - self._store_answered_at > 3 * self._patience:
            # The store is out of reach, so the ranks cannot agree on which of them reports.
            if self._rank <= 1:
                hint = "The job's store, which rank 0 or its launcher holds, does not answer either."
                print_error(f"abreast: {full_report(answers, self._size, self._timeout)}{hint}")
            local_job.quit_job(1)

    def _answer(self) -> Answer:
        sample = sample_stack(frames_by_thread().get(self._watched.ident or 0))
        if long_tasks := list(heartbeat.long_tasks):
            sample = dataclasses.replace(sample, long_task=long_tasks[0])
        since = self._moved_at
        if self._probe.seconds_waiting >= self._timeout / 2:
            # This overrides a long task on the host, which cannot finish while the GPU is stuck.
            place = f"waiting for its GPU, {sample.place},"
            since, sample = self._beaten_at, StackSample(place, False, True, None, sample.stack)
        seconds = time.monotonic() - since if heartbeat.beats == self._beats else 0.0
        return Answer(seconds, self._step(), sample)

    def _is_hung(self, answers: dict[int, Answer]) -> bool:
        """Whether no rank has made progress, and some rank is where no healthy run stays for long."""
        if not all_idle(answers, self._timeout):
            return False
        if any(answer.sample.stuck for answer in answers.values()):
            return True
        self._warn_once(f"No rank is kept waiting, so the job goes on, but {summary(answers, self._size)}.")
        return False

    def _warn_once(self, message: str) -> None:
        if self._warned_at_beat != self._beats:
            self._warned_at_beat = self._beats
            warn(message, LocalWarning)

    def _answer_polls(self) -> None:
        global _next_poll
        with contextlib.suppress(RuntimeError, ValueError):
            # A connection of its own, since the main thread may be blocked in the shared one.
            store = job_store().clone()  # type: ignore[attr-defined]
            while not self._stopped.wait(self._tick):
                while (
                    store.check([f"status-poll/{_next_poll}/verdict"])
                    and store.get(f"status-poll/{_next_poll}/verdict") != b"hung"
                ):
                    _next_poll += 1
                if self._wants_poll or store.check([f"status-poll/{_next_poll}"]):
                    self._take_part(store, f"status-poll/{_next_poll}")
                    self._wants_poll, self._quiet_until = False, time.monotonic() + self._timeout / 4
                self._store_answered_at = time.monotonic()

    def _take_part(self, store: dist.Store, name: str) -> None:
        poll, is_initiator = dist.PrefixStore(name, store), store.add(name, 1) == 1
        poll.set(str(self._rank), json.dumps(dataclasses.asdict(self._answer())))
        if is_initiator:
            self._wait_for(poll, [str(rank) for rank in range(self._size)], self._patience)
            answers = {rank: _parse(poll.get(str(rank))) for rank in range(self._size) if poll.check([str(rank)])}
            hung = heartbeat.beats == self._beats and not self._stopped.is_set() and self._is_hung(answers)
            if hung:
                text = f"abreast: {full_report(answers, self._size, self._timeout, departure_on(store))}"
                failures.report(lambda: print_error(text, end=""))
            poll.set("verdict", "hung" if hung else "moving")
        elif not self._wait_for(poll, ["verdict"], 2 * self._patience) and not self._stopped.is_set():
            # The initiator has frozen too. The next poll will find that.
            poll.compare_set("verdict", "", "void")
        if poll.check(["verdict"]) and poll.get("verdict") == b"hung":
            # Time for the others to read the verdict, in case this process hosts the store.
            time.sleep(self._tick)
            local_job.quit_job(1)

    def _wait_for(self, poll: dist.Store, keys: list[str], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not poll.check(keys):
            self._store_answered_at = time.monotonic()
            if time.monotonic() > deadline or self._stopped.wait(self._tick / 4):
                return False
        return True

    def _end_alone(self, report: str) -> None:
        """As an error that the script can catch, so that a notebook keeps its weights."""
        assert self._interrupter is not None
        step = self._step()
        self._interrupted_at_steps.append(step)
        self.report, heartbeat.hung = report, True
        self._quiet_until = time.monotonic() + max(self._timeout, _UNWIND_SECONDS)
        if self._interrupted_at_steps.count(step) > _MOST_INTERRUPTS or not self._interrupter.interrupt(self._stopped):
            print_error(f"abreast: {report}", end="")
            local_job.quit_job(1)


def _parse(text: bytes) -> Answer:
    fields = json.loads(text)
    return Answer(fields["seconds"], fields["step"], StackSample(**fields["sample"]))
