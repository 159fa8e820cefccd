"""torch's pipeline schedules, run on a stage that is not torch's `PipelineStage`."""

from typing import Any


def run_schedule(kind: type, stage: Any, micro_batches: int) -> None:
    """Call the stage's methods in the order of that schedule class, for the forward and backward passes of one update.

    The public `step` would split one batch evenly, infer fixed shapes, and compute the loss itself.
    """
    schedule = kind(stage, stage.num_stages, scale_grads=False)
    # Set afterwards, since torch 2.9's constructor refuses fewer micro-batches than stages.
    schedule._n_microbatches = micro_batches
    schedule._initialize_stage = lambda *_, **__: None
    schedule._has_backward = True
    schedule._step_microbatches()
