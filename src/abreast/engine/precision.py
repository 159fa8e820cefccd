"""Number formats, and loss scaling for float16."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from abreast.errors import ConfigurationError

_STORED = {"64-true": torch.float64, "bf16-true": torch.bfloat16}
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_NOTHING = nullcontext()


class LossScale:
    """torch's `GradScaler` policy. Its own class cannot be told that another rank overflowed."""

    def __init__(
        self, *, start: float = 2.0**16, floor: float = 1.0, interval: int | None = 2000, patience: int = 1
    ) -> None:
        """The scale doubles after `interval` good steps.

        From the `patience`-th overflow after that, each overflow halves it.
        """
        self.value = start
        self.good_steps = 0
        self.overflows = 0
        self._floor, self._interval, self._patience = floor, interval, patience
        self.is_fixed = interval is None and start <= floor
        # While overflow is checked on the device, it has the current value of the three numbers above.
        self._on_device: tuple[Tensor, ...] | None = None

    @property
    def factor(self) -> float | Tensor:
        return self.value if self._on_device is None else self._on_device[0]

    def judge_on_device(self, is_finite: Tensor, loss_is_finite: Tensor) -> Tensor:
        """`note_good_step` or `back_off`, with no wait. Returns whether the scale was to blame for the gradient."""
        numbers = self.value, self.good_steps, self.overflows
        value, good_steps, overflows = self._on_device or (
            is_finite.new_full((), n, dtype=torch.float64) for n in numbers
        )
        backs_off = ~is_finite & loss_is_finite
        overflowed = backs_off & (value > self._floor)
        overflows = overflows + overflowed
        value = torch.where(overflowed & (overflows >= self._patience), (value / 2).clamp(min=self._floor), value)
        good_steps = (good_steps + is_finite) * ~backs_off
        grows = good_steps == (self._interval or -1)
        self._on_device = torch.where(grows, value * 2, value), good_steps * ~grows, overflows * ~grows
        return overflowed

    def fetch(self) -> None:
        """Bring the numbers back from the device, which waits for it."""
        if self._on_device is not None:
            value, good_steps, overflows = torch.stack(self._on_device).tolist()
            self.value, self.good_steps, self.overflows, self._on_device = value, int(good_steps), int(overflows), None

    def back_off(self) -> bool:
        """False if the scale is too small to be the cause of an overflow."""
        self.good_steps = 0
        if self.value <= self._floor:
            return False
        self.overflows += 1
        if self.overflows >= self._patience:
            self.value = max(self._floor, self.value / 2)
        return True

    def note_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps == self._interval:
            self.value, self.good_steps, self.overflows = self.value * 2, 0, 0


def computing_dtype(precision: str) -> torch.dtype | None:
    """The dtype of matrix products, or None where the weights decide."""
    return _STORED.get(precision) or _AUTOCAST.get(precision)


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        # What weights and floating-point inputs are cast to. Under "32-true" they stay as the user made them.
        self.dtype = _STORED.get(name)
        self.loss_scale = LossScale() if name == "16-mixed" else LossScale(start=1.0, interval=None)
        self.autocast_dtype = _AUTOCAST.get(name)
        self.device_types = {device.type}
        if device.type == "mps" and self.dtype == torch.float64:
            raise ConfigurationError("Apple GPUs have no float64. Use precision='32-true', or accelerator='cpu'.")
        if device.type == "cuda" and name.startswith("bf16") and not _has_bfloat16():
            raise ConfigurationError(f"This GPU has no bfloat16 arithmetic for precision={name!r}. Use '16-mixed'.")

    def default_dtype(self) -> AbstractContextManager[Any]:
        """Makes the tensors that user code creates match the weights."""
        return _NOTHING if self.dtype is None else _default_dtype(self.dtype)

    def forward_context(self) -> AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return self.default_dtype()
        # A cached cast of a weight would outlive an optimizer step that is taken inside the user's step.
        return self._autocast_on_each(dtype=self.autocast_dtype, cache_enabled=False)

    def backward_context(self) -> AbstractContextManager[Any]:
        """Leaves autocast, for a backward pass that starts inside the user's step."""
        return _NOTHING if self.autocast_dtype is None else self._autocast_on_each(enabled=False)

    @contextmanager
    def _autocast_on_each(self, **options: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for device_type in self.device_types:
                stack.enter_context(torch.autocast(device_type, **options))
            yield


def _has_bfloat16() -> bool:
    # By default torch also counts a T4 or a V100, which only emulate it.
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
