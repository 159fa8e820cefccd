"""A Task's steps, with the batch hooks around them."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from abreast.errors import ConfigurationError
from abreast.session import Step
from abreast.session.state import Stage
from abreast.trainer.hooks import Hooks
from abreast.trainer.task import STEP_NAMES, Task


class TaskStep(Step):
    weight_name = "batch_weight"

    def __init__(self, task: Task, hooks: Hooks, stage: Stage, loader_index: int = 0) -> None:
        super().__init__(task.step(stage, loader_index), task.batch_weight)
        self._task, self._hooks, self._loader_index = task, hooks, loader_index
        self._start_hook, self._end_hook = f"on_{stage}_batch_start", f"on_{stage}_batch_end"
        self._hook_extras = () if stage == "train" else (loader_index,)
        self._reads_weight = stage != "predict" and task.reads_returned_weight
        self.name, self.has_end_hook = STEP_NAMES[stage], hooks.has(self._end_hook)

    def transfer(self, batch: Any, index: int, to_device: Callable[[Any], Any]) -> Any:
        return self._task.transfer(batch, index, self._loader_index, to_device)

    def returns_weight(self, output: Any) -> bool:
        if not (self._reads_weight and super().returns_weight(output)):
            return False
        if self.is_manual:
            raise ConfigurationError(
                "training_step returns a 'weight', but under manual optimization the backward pass has run by then. "
                "Define batch_weight(self, batch), and leave the key out."
            )
        return True

    def on_start(self, batch: Any, index: int) -> None:
        self._hooks(self._start_hook, batch, index, *self._hook_extras)

    def on_end(self, output: Any, batch: Any, index: int) -> None:
        self._hooks(self._end_hook, output, batch, index, *self._hook_extras)


class TrainingStep(TaskStep):
    def __init__(self, task: Task, hooks: Hooks, step_schedulers: Callable[[], None]) -> None:
        super().__init__(task, hooks, "train")
        self._step_schedulers = step_schedulers
        self.is_manual, self.reads_gradients = task.spec.manual_optimization, hooks.has("on_before_optimizer_step")

    def on_gradients(self, optimizer: Optimizer) -> None:
        # Under manual optimization the step is still running, and its random draws must go on undisturbed.
        (self._hooks if self.is_manual else self._hooks.on_all_ranks)("on_before_optimizer_step", optimizer)

    def on_stepped(self) -> None:
        self._step_schedulers()
