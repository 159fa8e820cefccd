"""A script's callbacks beside a sharded model. They may run it, or save it, on one rank alone."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from abreast._compat.huggingface_trainer import Trainer
from abreast.integrations.ranks import Purpose, Ranks
from abreast.session import SessionCore
from abreast.utils.patching import Patches

# These come between the passes of an evaluation or an update.
_BETWEEN_PASSES = "on_prediction_step", "on_substep_end"


class ShardedCallbacks:
    """After each event that a script listens to, the ranks serve those that are still in it."""

    def __init__(self, trainer: Trainer, session: SessionCore) -> None:
        patches = session.exit_stack.enter_context(closing(Patches()))
        self.close = patches.close
        self._handler, self._session = trainer.callback_handler, session
        self._ranks = Ranks(session.comm, session.engine.rejoin, self._gather)
        self._weights: dict[str, Any] = {}
        patches.wrap(self._handler, "call_event", self._call_event)
        if hasattr(trainer.model, "save_pretrained"):
            patches.wrap(trainer.model, "save_pretrained", self._save_pretrained)

    def whole_weights(self) -> dict[str, Any]:
        """On rank 0. In a callback, one rank may ask alone."""
        self._ranks.meet(Purpose.SAVE)
        weights, self._weights = self._weights, {}
        return weights

    def _gather(self, request: None) -> None:
        self._weights = self._session.gather_weights()

    def _call_event(self, call: Callable[..., Any], event: str, *args: Any, **options: Any) -> Any:
        control = call(event, *args, **options)
        modules = (getattr(getattr(each, event), "__module__", None) or "" for each in self._handler.callbacks)
        if event not in _BETWEEN_PASSES and not all(name.startswith("transformers.") for name in modules):
            self._ranks.meet(Purpose.FINISH)
            self._weights = {}
        return control

    def _save_pretrained(self, save: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if options.get("state_dict") is not None:
            return save(*args, **options)
        weights = self.whole_weights()
        return None if self._session.comm.topology.rank else save(*args, **options | {"state_dict": weights})
