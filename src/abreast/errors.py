"""Abreast's errors and warnings, and helpers that check arguments."""

import difflib
import logging
import math
import warnings
from collections.abc import Iterable


class AbreastError(Exception):
    """The base class of every error that Abreast raises on purpose.

    Examples:
        >>> try:
        ...     abreast.Trainer(precision="8-true")
        ... except abreast.AbreastError as error:
        ...     print(type(error).__name__)
        ConfigurationError
    """


class ConfigurationError(AbreastError, ValueError):
    """The settings, the module or the data cannot be run as they are. The message says what to change.

    Examples:
        >>> abreast.Trainer(max_epochs=1, global_batch_size=12).fit(Regression(), loader)
        Traceback (most recent call last):
        abreast.errors.ConfigurationError: global_batch_size=12 is not a multiple of the loader's batch size 8...
    """


class TrainingError(AbreastError, RuntimeError):
    """A run that has started cannot go on, for example because its gradients are no longer finite.

    Examples:
        >>> class Diverged(Regression):
        ...     def training_step(self, batch, batch_idx):
        ...         return super().training_step(batch, batch_idx) * torch.nan
        >>> trainer = abreast.Trainer(max_epochs=1, max_non_finite_steps=1, enable_progress_bar=False)
        >>> trainer.fit(Diverged(), loader)
        Traceback (most recent call last):
        abreast.errors.TrainingError: ...
    """


class CheckpointError(TrainingError):
    """A checkpoint cannot be written, read or resumed.

    Examples:
        >>> abreast.Trainer(max_epochs=1).fit(Regression(), loader, ckpt_path="no-such-folder")
        Traceback (most recent call last):
        abreast.errors.CheckpointError: ...no-such-folder...
    """


class RankLostError(TrainingError):
    """Another rank exited during a collective, or never joined it. The cause is on that rank."""


class AbreastWarning(UserWarning):
    """The category of Abreast's warnings: the run goes on, but may not do what you meant.

    Examples:
        >>> import warnings
        >>> class Misspelt(Regression):
        ...     def on_train_epoch_ends(self): ...
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", abreast.AbreastWarning)
        ...     abreast.Trainer(max_epochs=1).fit(Misspelt(), loader)
        Traceback (most recent call last):
        abreast.errors.AbreastWarning: ...Did you mean 'on_train_epoch_end'?
    """


class LocalWarning(AbreastWarning):
    """A warning whose cause only some ranks can see."""


class ScheduleWarning(AbreastWarning):
    """A scheduler is stepped at another interval than it was written for. `check` fails a job for it."""


def warn(message: str, category: type[AbreastWarning] = AbreastWarning) -> None:
    # No registry: Python would otherwise hide a warning that an earlier run in this process gave.
    warnings.warn_explicit(message, category, "abreast", 0)


def inform(message: str) -> None:
    logging.getLogger("abreast").info(message)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The sentence to follow "unknown name": the nearest choice, or all of them."""
    names = {name.lower(): name for name in sorted(choices)}
    # "bf16" is short for "bf16-mixed", and only looks more like "bf16-true".
    completed = [name for name in names if name.startswith(f"{word.lower()}-")]
    nearest = completed or difflib.get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {names[nearest[0]]!r}?" if nearest else f"Choose from: {', '.join(names.values())}."


def listed(items: Iterable[object], limit: int = 8) -> str:
    words = [str(item) for item in items]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but `None` or a whole number of at least `minimum`."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < minimum):
        raise ConfigurationError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        raise ConfigurationError(f"Unknown {name} {value!r}. {suggestion(str(value), names)}")


def never_logged(callback_name: str, monitor: str, logged: Iterable[str]) -> ConfigurationError:
    names = ", ".join(sorted(logged)) or "nothing"
    return ConfigurationError(
        f"{callback_name} monitors {monitor!r}, which was never logged. Logged so far: {names}. "
        f"Monitor one of those, or call self.log({monitor!r}, ...)."
    )


def inexact(what: str, reason: str, way_out: str) -> ConfigurationError:
    return ConfigurationError(f"exact=True cannot be used with {what}: {reason}. {way_out}, or leave exact out.")


def require_positive(name: str, value: object, advice: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigurationError(f"{name} must be a finite number above 0, not {value!r}.{advice}")
