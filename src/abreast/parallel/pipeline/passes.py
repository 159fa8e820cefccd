"""One rank's part in an update of a pipeline: its stages' passes, and the messages between the stages."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abreast.parallel.mesh import ParallelMesh
from abreast.parallel.pipeline.schedules import Action, program
from abreast.parallel.pipeline.split_backward import backward_to_inputs
from abreast.parallel.pipeline.stage import Pass, StageMetadata, StageRunner
from abreast.utils.spans import span

# Notes travel on the host, apart from the tensors, which have tag 0.
_NOTE_TAG = 1


@span("purpose", "the pipeline")
class PipelinePasses:
    """Each message has a note with its tensors' shapes, so micro-batches may differ in theirs."""

    def __init__(
        self, mesh: ParallelMesh, runner: StageRunner, schedule: str, step: Callable[[Action], Tensor | None]
    ) -> None:
        """`step` runs the user's step for a forward action, and gives the scaled loss if it gets to the end."""
        self._rank, self._ranks, self._device = mesh.stage, mesh.shape.pipeline, mesh.world.device
        self._host, self._group = mesh.group("cpu", "pipeline"), mesh.group(self._device.type, "pipeline")
        self._runner, self._schedule, self._step = runner, schedule, step
        # By stage and micro-batch.
        self._passes: dict[tuple[int, int], Pass] = defaultdict(Pass)
        self._roots: dict[tuple[int, int], list[tuple[Tensor, Tensor | None]]] = defaultdict(list)
        self._postponed: dict[tuple[int, int], Callable[[], None]] = {}
        self._sending: list[Any] = []

    def run(self, count: int, *, trains: bool) -> None:
        verbs = {"run": self._run, "send": self._send, "receive": self._receive}
        instructions = program(self._schedule, self._ranks, count, self._rank, trains=trains)
        last_uses = {action[1:]: place for place, (verb, action) in enumerate(instructions) if verb != "receive"}
        for place, (verb, action) in enumerate(instructions):
            verbs[verb](action)
            if last_uses.get(action[1:]) == place:
                del self._passes[action.stage, action.micro_batch]
        self._finish_sending()

    def _run(self, action: Action) -> None:
        key = action.stage, action.micro_batch
        this = self._passes[key]
        if action.kind == "forward":
            this.stage = action.stage
            loss = self._runner.forward(this, partial(self._step, action))
            if loss is not None and loss.requires_grad:
                self._roots[key] = [(loss, None)]
        elif action.kind == "weights":
            self._runner.backward(this, self._postponed.pop(key, lambda: None))
        elif pairs := self._roots.pop(key, None):
            self._runner.backward(this, partial(self._backward, key, *zip(*pairs, strict=True)))

    def _backward(self, key: tuple[int, int], roots: Sequence[Tensor], seeds: Sequence[Any]) -> None:
        if self._schedule == "zero_bubble":
            self._postponed[key] = backward_to_inputs(roots, seeds, _wanting(self._passes[key].inputs))
        else:
            torch.autograd.backward(roots, seeds)

    @span("collective")
    def _send(self, action: Action) -> None:
        this, is_forward = self._passes[action.stage, action.micro_batch], action.kind == "forward"
        gradients = [] if is_forward else [tensor.grad for tensor in _wanting(this.inputs)]
        # Zeros in place of a missing gradient would make unused parameters look used.
        note = this.to_send if is_forward else [gradient is not None for gradient in gradients]
        tensors = this.outputs if is_forward else [gradient for gradient in gradients if gradient is not None]
        peer = (self._rank + (1 if is_forward else -1)) % self._ranks
        self._finish_sending()
        content = torch.frombuffer(bytearray(pickle.dumps(note)), dtype=torch.uint8)
        for part in torch.tensor([len(content)], device="cpu"), content:
            self._sending.append(self._host.send([part], peer, _NOTE_TAG))
        for tensor in filter(Tensor.numel, tensors):
            self._sending.append(dist.isend(tensor.detach().contiguous(), group=self._group, group_dst=peer))

    @span("collective")
    def _receive(self, action: Action) -> None:
        direction = 1 if action.kind == "forward" else -1
        key, peer = (action.stage + direction, action.micro_batch), action.stage % self._ranks
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._host.recv([length], peer, _NOTE_TAG).wait()
        content = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self._host.recv([content], peer, _NOTE_TAG).wait()
        note, this = pickle.loads(content.numpy().tobytes()), self._passes[key]

        def received(like: Any) -> Tensor:
            tensor = torch.empty(like.shape, dtype=like.dtype, device=self._device)
            if tensor.numel():
                dist.recv(tensor, group=self._group, group_src=peer)
            return tensor

        if isinstance(note, StageMetadata):
            this.received, this.inputs = note, [received(s).requires_grad_(s.requires_grad) for s in note.specs]
        elif direction < 0:
            outputs = zip(_wanting(this.outputs), note, strict=True)
            self._roots[key] = [(output, received(output)) for output, has_gradient in outputs if has_gradient]

    @span("collective")
    def _finish_sending(self) -> None:
        while self._sending:
            self._sending.pop().wait()


def _wanting(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]
