"""TRL's trainers that generate their own batches, such as `GRPOTrainer`, as the same run on any layout.

They generate for several micro-batches at once, and keep the rest in a buffer. Here all ranks fill that buffer
together, before the update's passes: each samples some of the completions, and each completion has noise of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast._compat.huggingface_trainer import GENERATE, PREPARE_INPUTS, SCORE, Trainer, TRLInternals
from abreast.data.batch import GlobalBatch
from abreast.errors import ConfigurationError
from abreast.integrations.run import Run
from abreast.integrations.transformers.arguments import UPDATE_SIZE
from abreast.utils.nested import moved, on_host
from abreast.utils.patching import Patches
from abreast.utils.randomness import preserved_random_state

# The trainer's attributes for features that keep state on one rank, or outside the job.
_FOR_ONE_RANK = ("use_vllm", "use_transformers_continuous_batching", "use_adaptive_entropy", "rollout_func", "tools")


def generates(trainer: Trainer) -> bool:
    return hasattr(TRLInternals(trainer), "buffered_inputs")


class Generation:
    def __init__(self, trainer: Trainer, run: Run, patches: Patches) -> None:
        self._trainer, self._trl, self._run, self._comm = trainer, TRLInternals(trainer), run, run.session.comm
        for name in (name for name in _FOR_ONE_RANK if getattr(trainer, name, None) and not run.is_alone):
            raise ConfigurationError(
                f"{type(trainer).__name__} with {name} would not be the same run on several ranks. Leave that out, or "
                "use one device."
            )
        if self._comm.topology.slice_count > 1:
            raise ConfigurationError(f"strategy='dp' cannot cut up {type(trainer).__name__}'s batches. Use 'ddp'.")
        args = trainer.args
        if getattr(args, "generation_batch_size", None):
            # A resumed run keeps its K, on however many ranks.
            steps = max(1, args.steps_per_generation * args.gradient_accumulation_steps // getattr(args, UPDATE_SIZE))
            patches.set(args, "steps_per_generation", steps)
            patches.set(args, "generation_batch_size", steps * args.per_device_train_batch_size)
        self._prepare_inputs = self._trl.prepare_inputs
        patches.wrap(trainer, PREPARE_INPUTS, self._inputs_of_step)
        # For each micro-batch of the update: the count of those before it in the run, and its inputs.
        self._prepared: dict[int, tuple[int, Any]] = {}
        self._current: Any = None
        self._count = 0

    def start_update(self, batch: GlobalBatch, first: int, size: int) -> None:
        """A collective. The update has the micro-batches from `first` on."""
        trl, own = self._trl, {micro.index: micro.batch for micro in batch.micro_batches}
        prompts = {index: each for share in self._comm.all_gather_object(own) for index, each in share.items()}
        self._trainer.model.train()
        self._prepared = {}
        for index in range(first, first + size):
            trl.micro_step = self._count
            with self._run.on_all_ranks("generation", index), self._shared_out(index):
                inputs = self._prepare_inputs(prompts[index])
            self._run.session.engine.rejoin()
            self._prepared[index], self._count = (trl.micro_step, inputs), trl.micro_step + 1

    def before_batch(self, index: int) -> None:
        self._trl.micro_step, self._current = self._prepared[index]

    def state_dict(self) -> dict[str, Any]:
        args = self._trainer.args
        period = args.steps_per_generation * getattr(self._trainer, "num_iterations", 1)
        is_used_up = self._count % period == 0
        return {"count": self._count, "buffer": [] if is_used_up else on_host(self._trl.buffered_inputs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._trl.buffered_inputs = state["count"], moved(state["buffer"], self._comm.device)

    def _inputs_of_step(self, prepare: Callable[[Any], Any], prompts: Any) -> Any:
        inputs, self._current = self._current, None
        return prepare(prompts) if inputs is None else inputs

    @contextmanager
    def _shared_out(self, index: int) -> Iterator[None]:
        trainer = self._trainer
        with closing(Patches()) as patches:
            if hasattr(trainer, GENERATE) and not any(getattr(trainer, name, None) for name in _FOR_ONE_RANK):
                patches.wrap(trainer, GENERATE, lambda generate, *args: self._generate(index, generate, *args))
            if hasattr(trainer, SCORE):
                patches.wrap(trainer, SCORE, self._score)
            yield

    def _generate(self, index: int, generate: Callable[..., Any], prompts: list[Any], *rest: Any) -> Any:
        topology, session, rows = self._comm.topology, self._run.session, len(prompts)
        seeds = session.seeds("generation")
        if any(rest[:2]):
            # Images are not listed by row, so every rank generates for all rows.
            chunks, own = [range(rows)], [range(rows)]
        else:
            # Padding changes the last bits, so an exact run makes the same chunks on any layout.
            size = self._trainer.args.per_device_train_batch_size if session.settings.exact else None
            size = size or -(-rows // topology.data_size)
            chunks = [range(start, min(rows, start + size)) for start in range(0, rows, size)]
            own = chunks[topology.data_rank :: topology.data_size]
        results = {}
        for chunk in own:
            noise = [seeds.value("row", session.state.global_step, index, row) for row in chunk]
            with preserved_random_state(self._comm.device), _sampling_by_row(noise, self._comm.device):
                results[chunk.start] = generate(prompts[chunk.start : chunk.stop], *rest)
        session.engine.rejoin()
        everyones = {start: each for share in self._comm.all_gather_object(results) for start, each in share.items()}
        return _joined([everyones[chunk.start] for chunk in chunks])

    def _score(self, score: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Every rank calls the reward functions, which may note metrics. Rank 0's rewards count."""
        rewards = score(*args, **kwargs)
        self._run.session.engine.rejoin()
        return self._comm.broadcast_object(rewards)


def _joined(results: list[Any]) -> Any:
    """Each is a list with an item for each row, or a tuple of such lists and of Nones."""
    if isinstance(results[0], tuple):
        return tuple(_joined(list(column)) for column in zip(*results, strict=True))
    return None if results[0] is None else [item for result in results for item in result]


@contextmanager
def _sampling_by_row(seeds: list[int], device: torch.device) -> Iterator[None]:
    """`generate` draws for a whole batch from one generator, so a row's tokens would depend on the rows beside it."""
    generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def sample(multinomial: Callable[..., Tensor], probabilities: Tensor, num_samples: int, **options: Any) -> Tensor:
        if len(probabilities) != len(generators):
            return multinomial(probabilities, num_samples, **options)
        rows = zip(probabilities, generators, strict=True)
        return torch.stack([multinomial(row, num_samples, generator=generator) for row, generator in rows])

    with closing(Patches()) as patches:
        patches.wrap(torch, "multinomial", sample)
        yield
