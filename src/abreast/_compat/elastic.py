"""torch's elastic agent, which can be extended only by overriding private methods."""

from typing import Any

from torch.distributed.elastic.agent.server import RunResult, WorkerGroup
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent


class HookedAgent(LocalElasticAgent):
    """A subclass overrides the hooks, which do nothing here."""

    @property
    def restarts_left(self) -> int:
        return self._remaining_restarts

    def forbid_restarts(self) -> None:
        self._remaining_restarts = 0

    def before_start(self, group: WorkerGroup) -> None:
        """Called before each attempt's ranks are started."""

    def after_start(self, pids: list[int]) -> None:
        """Called once the ranks run. torch has just installed its own signal handlers."""

    def after_stop(self) -> None:
        """Called when the agent has ended the ranks, in order to start them again."""

    def before_poll(self) -> None:
        """Called each time before the agent checks on the ranks."""

    def on_failure(self, group: WorkerGroup, result: RunResult) -> None:
        """Called when a rank has failed, before the agent decides on a restart."""

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.before_start(worker_group)
        pids: dict[int, Any] = super()._start_workers(worker_group)
        self.after_start(list(pids.values()))
        return pids

    def _stop_workers(self, *args: Any, **kwargs: Any) -> None:
        super()._stop_workers(*args, **kwargs)
        self.after_stop()

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self.before_poll()
        result: RunResult = super()._monitor_workers(worker_group)
        if result.is_failed():
            self.on_failure(worker_group, result)
        return result
