"""The gradient of rows that several micro-batches' losses depend on.

A micro-batch's rows need the sum of all passes' gradients for them, but its graph lives only during its own pass. A
contrastive or a balancing loss is the same in every pass, so each pass can work that sum out from its own gradient.
Whatever is then still missing is kept as a residual. It is only rounding, unless the passes' losses differ.
"""

from functools import partial

import torch
from torch import Tensor

from abreast.config import Settings
from abreast.data.batch import MicroBatch
from abreast.distributed.communicator import Communicator
from abreast.distributed.ordered_sum import RoundSum
from abreast.errors import TrainingError
from abreast.session.across_batch.rows import JoinedRows, with_own_rows

# By precision: below which fraction of the largest gradient a residual is taken for rounding.
_ROUNDING = {"64-true": 1e-12, "32-true": 1e-5, "16-mixed": 2**-8, "bf16-mixed": 2**-6, "bf16-true": 2**-6}
# By how much, on average, a micro-batch's rows may differ between two passes. A GPU's kernels need not repeat exactly.
_MOST_DRIFT = 1e-2


class LossSeed:
    """The gradient that the engine starts a backward pass with. It holds the loss scale and the engine's divisor."""

    value: Tensor | None = None

    def watch(self, loss: Tensor) -> None:
        if loss.requires_grad:
            loss.register_hook(partial(setattr, self, "value"))


class RowGradients:
    """For the tensors of one call. Residuals are gradients of the weighted sum of the losses, not of their mean."""

    def __init__(self, rows: JoinedRows, comm: Communicator, settings: Settings) -> None:
        self.rows, self._comm, self._settings = rows, comm, settings
        self.residuals = {
            column: torch.zeros_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
            for column, tensor in enumerate(rows.tensors)
            if rows.require_grad[column]
        }
        self._largest = {column: residual.new_zeros(()) for column, residual in self.residuals.items()}
        self._sums: dict[int, RoundSum] = {}
        self._of_round: dict[int, Tensor] = {}
        # Becomes 1 if a pass computes other rows than the first pass did.
        self._drifted = torch.zeros((), device=rows.tensors[0].device)

    def start_passes(self) -> None:
        ordered = self._settings.exact
        self._sums = {column: RoundSum(self._comm, like, ordered=ordered) for column, like in self.residuals.items()}

    def joined(self, micro: MicroBatch, own: tuple[Tensor, ...], seed: LossSeed, *, delivers: bool) -> list[Tensor]:
        """What the call returns. Unless it `delivers` gradients to its own rows, all of them go to the residual."""
        places = self._compare(micro, own)
        factor = self.rows.weight / micro.weight if delivers and micro.weight else 0.0
        outputs = []
        for column, (tensor, place) in enumerate(zip(self.rows.tensors, places, strict=True)):
            backward = partial(self._backward, column, micro, place, factor, seed)
            has_gradient = column in self.residuals and torch.is_grad_enabled()
            outputs.append(with_own_rows(tensor, own[column], place, backward) if has_gradient else tensor.clone())
        return outputs

    def end_round(self) -> None:
        """In an exact run, a collective after each round."""
        for column, total in self._sums.items():
            total.add(self._of_round.pop(column, None))

    def end_passes(self) -> None:
        """A collective."""
        for column, total in self._sums.items():
            self.residuals[column] += total.total()
        self._sums = {}

    def require_same_rows(self) -> None:
        """A collective, which waits for the device."""
        if self._comm.reduce_values([float(self._drifted)])[0]:
            raise _not_repeatable()

    def needs_correction(self) -> bool:
        """Whether the residual is more than rounding. A collective, which waits for the device."""
        if not self.residuals:
            return False
        sizes = [each.abs().max() if each.numel() else each.sum() for each in self.residuals.values()]
        numbers = torch.stack([each.float() for each in (*sizes, *self._largest.values())])
        # A gradient that is not finite drops the update, and needs no correction.
        values = self._comm.reduce_values(numbers.nan_to_num(0, 0).tolist(), "max")
        rounding = _ROUNDING[self._settings.precision]
        return any(size > rounding * largest for size, largest in zip(values, values[len(sizes) :], strict=False))

    def correction_loss(self, micro: MicroBatch, own: tuple[Tensor, ...], total_weight: float) -> Tensor:
        """A loss whose mean over the micro-batches has the residual as its gradient."""
        places = self._compare(micro, own)
        terms = [(own[c].to(residual) * residual[places[c]]).sum() for c, residual in self.residuals.items()]
        return sum(terms[1:], terms[0]) * (self.rows.count / total_weight)

    def _compare(self, micro: MicroBatch, own: tuple[Tensor, ...]) -> list[slice]:
        """Note whether these are the rows of the micro-batch's first pass, and return where those are."""
        places = self.rows.places_of(micro) or []
        before = [tensor[place] for tensor, place in zip(self.rows.tensors, places, strict=False)]
        if [tensor.shape for tensor in before] != [tensor.shape for tensor in own]:
            raise _not_repeatable()
        for first, now in zip(before, own, strict=True):
            drift = (first.float() - now.detach().to(first.device).float()).abs().sum()
            self._drifted = self._drifted.maximum(drift > _MOST_DRIFT * first.float().abs().sum())
        return places

    def _backward(
        self, column: int, micro: MicroBatch, place: slice, factor: float, seed: LossSeed, gradient: Tensor
    ) -> Tensor | None:
        if seed.value is None:
            raise TrainingError(
                "The step takes a gradient through the result of across_batch, which would lack the other "
                "micro-batches' parts. Take it before that call, or detach the result."
            )
        dtype = self.residuals[column].dtype
        term = gradient.to(dtype) * (micro.weight / seed.value.to(gradient.device, dtype).reshape(()))
        if (delivered := term[place] * factor).numel():
            self._largest[column] = self._largest[column].maximum(delivered.abs().max())
        term[place] -= delivered
        if self._settings.exact:
            self._of_round[column] = term
        elif self._comm.topology.reports:
            self._sums[column].add(term)
        return gradient[place] * factor if factor else None


def _not_repeatable() -> TrainingError:
    return TrainingError(
        "across_batch runs the step up to that call twice, and the two passes gave it different rows. Something "
        "changes between them: an attribute that the step updates, a generator that the model does not hold, or an "
        "on_train_batch_start hook that changes the batch or draws random numbers. Move that after the call, or into "
        "the loader."
    )
