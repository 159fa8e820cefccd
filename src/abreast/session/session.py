"""The Session: Abreast for a loop that you write yourself."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from abreast.checkpoint.folder import Location
from abreast.config import Settings
from abreast.data.batch import GlobalBatch
from abreast.errors import ConfigurationError, require_count, require_positive
from abreast.launch.launcher import Launcher
from abreast.loggers import Logger
from abreast.session.batches import Batches
from abreast.session.block import SessionBlock
from abreast.session.checkpointing.policy import CheckpointPolicy
from abreast.session.own_evaluation import ReturnedMetrics
from abreast.session.own_guards import backward_refused, warn_of_updates_in_loop
from abreast.session.remote_call import RemoteCall, call_remotely
from abreast.session.run_config import RunConfig, require_flags, require_location
from abreast.session.state import RunState
from abreast.session.steps import Step
from abreast.strategies import Strategy
from abreast.utils.randomness import preserved_random_state
from abreast.utils.spans import span

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


class BatchResult(NamedTuple):
    """What `Session.forward_backward` returns, the same on every rank.

    Attributes:
        loss: The weighted mean over the global batch, with no graph. None if every micro-batch was skipped.
        weight: What that is a mean over: the samples, or the sum of the loader's `weight`.

    Examples:
        >>> with abreast.Session(global_batch_size=16, enable_progress_bar=False) as run:
        ...     model = run.setup_model(nn.Linear(8, 1))
        ...     optimizer = run.setup_optimizer(torch.optim.SGD(model.parameters(), 0.1))
        ...     for batch in run.setup_loader(loader).until(step=1):
        ...         result = run.forward_backward(batch, lambda micro: mse_loss(model(micro[0]), micro[1]))
        ...         norm = run.optimizer_step(optimizer)
        >>> result.loss.shape, result.weight
        (torch.Size([]), 16.0)
    """

    loss: Tensor | None
    weight: float


@span("entry")
class Session(SessionBlock):
    """Runs a training loop of your own on one device or many, with the same result.

    Every rank runs the `with` block, and must make the same calls in it. Entering it seeds torch, NumPy and `random`.
    The arguments mean what they do for the `Trainer`.

    Args:
        accelerator: "auto", "cpu", "cuda", "mps", "tpu", or "xla" for any of XLA's devices.
        devices: How many on each node, or a list of GPU indices. "auto" is every GPU, or one CPU process.
        num_nodes: How many machines the job must have. By default, as many as it has.
        strategy: A name such as "ddp" or "fsdp", or a Strategy object.
        launcher: For `launch`: "spawn" for fresh processes on this machine, or "ray" or a RayLauncher.
        precision: "32-true", "64-true", "bf16-mixed", "bf16-true" or "16-mixed".
        global_batch_size: The samples in one global batch, whatever the number of devices.
        micro_batches_per_step: The loader's batches in one global batch, for loaders with no fixed batch size.
        accumulate_grad_batches: The loader's batches in one global batch on each rank.
        seed: Decides shuffling and all noise. By default, rank 0's torch.initial_seed().
        sync_batchnorm: Compute BatchNorm's statistics over all ranks' micro-batches.
        find_unused_parameters: False makes it an error to step a parameter that has no gradient.
        activation_checkpointing: Recompute each repeated block in backward, to save memory.
        compile: Compile each repeated block with torch.compile. A string names its back end.
        exact: Compute the same bits on any number of devices, under single, ddp, ddp_sharded, fsdp and hsdp.
        exact_threads: The CPU threads of each rank in an exact run. By default 1, or a resumed run's own.
        log_every_n_steps: How many steps each report of logged values covers.
        max_non_finite_steps: How many updates in a row may be dropped before the run ends in an error.
        hang_timeout: How many seconds the job may stand still before it ends with a report of why.
        logger: True writes metrics.jsonl in the run's folder, False writes nothing; or Logger objects.
        default_root_dir: A folder or an fsspec URL, in whose "runs" each run gets a folder. By default, ".".
        enable_progress_bar: Show progress and a closing table.
        enable_checkpointing: False keeps no checkpoints in the run's folder, not even on a signal.
        keep_checkpoints: How many of the newest checkpoints stay in the run's folder. By default, all.

    Examples:
        >>> with abreast.Session(global_batch_size=16, seed=0, enable_progress_bar=False) as run:
        ...     model = run.setup_model(nn.Linear(8, 1))
        ...     optimizer = run.setup_optimizer(torch.optim.AdamW(model.parameters(), 0.01))
        ...     batches = run.setup_loader(DataLoader(dataset, batch_size=4, shuffle=True))
        ...     for batch in batches.until(step=10):
        ...         result = run.forward_backward(batch, lambda micro: mse_loss(model(micro[0]), micro[1]))
        ...         norm = run.optimizer_step(optimizer, max_norm=1.0)
        ...         run.log("loss", result.loss)
        >>> run.step, run.epoch
        (10, 2)
    """

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        num_nodes: int | None = None,
        strategy: str | Strategy = "auto",
        launcher: str | Launcher = "auto",
        precision: str = Settings.precision,
        global_batch_size: int | None = None,
        micro_batches_per_step: int | None = None,
        accumulate_grad_batches: int | None = None,
        seed: int | None = None,
        sync_batchnorm: bool | None = None,
        find_unused_parameters: bool | None = None,
        activation_checkpointing: bool = False,
        compile: bool | str = False,
        exact: bool = False,
        exact_threads: int | None = None,
        log_every_n_steps: int = Settings.log_every_n_steps,
        max_non_finite_steps: int = Settings.max_non_finite_steps,
        hang_timeout: float = Settings.hang_timeout,
        logger: bool | Logger | Sequence[Logger] | None = True,
        default_root_dir: str | os.PathLike[str] | None = None,
        enable_progress_bar: bool = True,
        enable_checkpointing: bool = True,
        keep_checkpoints: int | None = None,
    ) -> None:
        require_flags(enable_checkpointing=enable_checkpointing)
        require_count("keep_checkpoints", keep_checkpoints)
        if keep_checkpoints is not None and enable_checkpointing is False:
            raise ConfigurationError("enable_checkpointing=False contradicts keep_checkpoints. Remove one.")
        config = RunConfig.from_arguments(
            accelerator=accelerator,
            devices=devices,
            num_nodes=num_nodes,
            strategy=strategy,
            launcher=launcher,
            precision=precision,
            global_batch_size=global_batch_size,
            micro_batches_per_step=micro_batches_per_step,
            accumulate_grad_batches=accumulate_grad_batches,
            seed=seed,
            sync_batchnorm=sync_batchnorm,
            find_unused_parameters=find_unused_parameters,
            activation_checkpointing=activation_checkpointing,
            compile=compile,
            exact=exact,
            exact_threads=exact_threads,
            log_every_n_steps=log_every_n_steps,
            max_non_finite_steps=max_non_finite_steps,
            hang_timeout=hang_timeout,
            logger=logger,
            default_root_dir=default_root_dir,
            enable_progress_bar=enable_progress_bar,
        )
        config.how_to_resume = "resume with run.resume('last')"
        self._saves = enable_checkpointing is not False
        super().__init__(config, RunState(seed), "fit", [CheckpointPolicy(keep_checkpoints or -1)] * self._saves)

    def launch(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(run, *args)` inside this Session's `with`, on ranks that are started for it where need be.

        This is how a notebook uses several devices, since other ranks cannot run its cells. The ranks work on copies.

        Args:
            function: Takes the open Session. It is sent to the ranks with all that it refers to.
            args: Its further arguments.

        Returns:
            What the function returns on rank 0, or on this rank if the process is one of the ranks.
        """
        self.config.locate()
        if (launcher := self.config.remote_launcher()) is None:
            with self:
                return function(self, *args)
        call = RemoteCall(self.config, self.state, partial(self.launch, function, *args), lambda _: self.state)
        parts = {"the function": function} | {f"argument {place}": value for place, value in enumerate(args, 1)}
        result: T = call_remotely(launcher, call, parts, lambda _: False, partial(setattr, self, "state"))
        return result

    def setup_model(self, model: M | Callable[[], M], *, name: str | None = None) -> M:
        """Put a model on the devices, with rank 0's weights, and shard it if the strategy does. It is not wrapped.

        Args:
            model: An `nn.Module`, or a function that builds one. A sharding strategy runs the function such that no
                rank holds the full model. Its train or eval mode is left as it is.
            name: With several models, the prefix of this one's weights in checkpoints. By default "model_0" and so on.
        """
        setup, name = self._open_setup("setup_model"), name or f"model_{len(self._models.by_name)}"
        self._models.require_new(model, name)
        with self._calling("setup_model"):
            return setup.add_model(model, name)  # type: ignore[return-value]

    def setup_optimizer(self, optimizer: T) -> T:
        """Have an optimizer's gradients summed, and its state sharded and saved. Returns the same object.

        Args:
            optimizer: Built from the parameters of models that have been set up.
        """
        self._open_setup("setup_optimizer").add_optimizer(optimizer)  # type: ignore[arg-type]
        return optimizer

    def setup_loader(self, loader: Iterable[Any], *, weight: Callable[[Any], Any] | None = None) -> Batches:
        """Share out the training data among the ranks.

        Args:
            loader: An ordinary loader, the same on every rank, with no DistributedSampler.
            weight: Takes one of its batches, and says what the loss is a mean over. By default, the samples.
        """
        setup = self._open_setup("setup_loader")
        with self._calling("setup_loader"):
            return setup.add_loader(loader, weight)

    def track(self, **objects: Any) -> None:
        """Have objects saved in checkpoints, and restored by `resume`.

        Args:
            objects: By name: schedulers, torchmetrics objects, or anything with `state_dict` and `load_state_dict`.
                Rank 0's state is saved. Models and optimizers that have been set up are saved anyway.
        """
        setup = self._open_setup("track")
        for name, value in objects.items():
            if not any(value is known for known in (*self._models.by_name.values(), *setup.optimizers)):
                self._tracked.add(name, value)
            if name in self._tracked.metrics and self.data_world_size > 1:
                warn_of_updates_in_loop(name, value, self._guards, self._parts("track")[0].is_in_users_code)
        setup.adopt_metric_objects()

    def resume(self, path: Location = "last", *, weights_only: bool = False) -> bool:
        """Go on from a checkpoint, whatever strategy and number of devices wrote it. Call it after all other set-up.

        A job that its launcher has restarted goes on from its own newest checkpoint, whatever `path` says.

        Args:
            path: A checkpoint's folder, a run's folder, or "last", which starts afresh where nothing was saved.
            weights_only: Start a new run from those of the checkpoint's weights that fit.

        Returns:
            Whether anything was loaded.
        """
        require_location("The checkpoint's path", path)
        setup = self._open_setup("resume")
        with self._calling("resume", needs_model=True):
            return setup.resume(path, weights_only=weights_only)

    def forward_backward(self, batch: GlobalBatch, function: Callable[[Any], Any]) -> BatchResult:
        """Leave in `.grad` the gradient of the global batch's weighted mean loss, summed over all ranks.

        Several calls before one `optimizer_step` add up, as `backward` does.

        Args:
            batch: The loop's current batch.
            function: Takes one micro-batch, on the device, and returns its mean loss. It may instead return
                `{"loss": loss, "weight": count}`, or None to skip the micro-batch. It runs once for each
                micro-batch that this rank has, which may be never.
        """
        loop, setup = self._parts("forward_backward")
        if batch is not loop.batch or setup.batches is None or batch is None:
            raise ConfigurationError(
                "forward_backward takes the batch that the loop is at, unchanged: `for batch in batches.until(...)`, "
                "with `batches = run.setup_loader(loader)`. Unpack and move the data in the function."
            )
        step = Step(self._indexed(function, backward_refused), setup.batches.weight)
        with loop.call("forward_backward"):
            loop.share_checksum()
            result = loop.updates.forward_backward(batch, step)
            loop.reseed("backward")
        return BatchResult(_as_tensor(result.loss), result.weight)

    def optimizer_step(self, optimizer: Optimizer, *others: Optimizer, max_norm: float | None = None) -> Tensor | None:
        """Clip, step, and clear the gradients. A non-finite gradient drops the step on all ranks, with a warning.

        It adds one to `step`. With several optimizers, all steps on one batch count as one.

        Args:
            optimizer: One that has been set up.
            others: More optimizers, whose gradients are clipped together with its.
            max_norm: The largest 2-norm of the full gradient, however that is sharded.

        Returns:
            That norm before clipping, or None if every micro-batch was skipped.
        """
        (loop, setup), optimizers = self._parts("optimizer_step"), (optimizer, *others)
        if not all([each in setup.optimizers for each in optimizers]):
            raise ConfigurationError("optimizer_step takes optimizers that have been given to setup_optimizer.")
        if max_norm is not None:
            require_positive("max_norm", max_norm, " Use None for no clipping.")
        with loop.call("optimizer_step", setup.optimizers.index(optimizer)):
            norm = loop.updates.optimizer_step(optimizers, max_norm or self.settings.gradient_clip_val)
            if not all([type(each) in (Adam, AdamW, SGD) for each in optimizers]):
                loop.reseed("step")
        return _as_tensor(norm)

    def evaluate(
        self, loader: Iterable[Any], function: Callable[[Any], Any], *, weight: Callable[[Any], Any] | None = None
    ) -> dict[str, float]:
        """Run over all of a loader in eval mode and without gradients. Each sample counts once.

        Args:
            loader: An ordinary loader, the same on every rank.
            function: Takes one micro-batch, and returns a dict of means over it, or calls `log`. A lone number is
                named "val_loss". The key "weight" takes the place of the next argument.
            weight: Takes a batch, and says what its values are means over. By default, the samples.

        Returns:
            Each name's value over all the data, the same on every rank. The loggers get them too.
        """
        loop, setup = self._parts("evaluate")
        if isinstance(loader, Batches):
            weight, loader = weight or loader.weight, loader.loader
        with self._calling("evaluate", needs_model=True):
            setup.prepare_evaluation()
            step = ReturnedMetrics(self._indexed(function), weight, self.metric_logger)
            with self._evaluation.over(loader, "validation", "validation") as (evaluator, sharded):
                metrics, objects = evaluator.evaluate("validation", sharded, step)
            self.metric_logger.objects.reset(objects)
            loop.report("validation", dict(metrics))
        return metrics

    def predict(self, loader: Iterable[Any], function: Callable[[Any], T]) -> list[T]:
        """Each batch's output on the CPU, in the loader's order, on every rank.

        Args:
            loader: An ordinary loader, the same on every rank.
            function: Takes one batch, and returns its output. It runs in eval mode and without gradients.
        """
        _, setup = self._parts("predict")
        with self._calling("predict", needs_model=True):
            setup.prepare_evaluation()
            loader = loader.loader if isinstance(loader, Batches) else loader
            with self._evaluation.over(loader, "predict", "prediction") as (evaluator, sharded):
                return evaluator.predict(sharded, Step(self._indexed(function)))

    def save(self, path: Location | None = None, *, wait: bool = True) -> str:
        """Write a checkpoint: weights, optimizers, tracked objects, counters, metrics and the place in the data.

        Args:
            path: The checkpoint's folder. By default, one in the run's folder, where `resume("last")` finds it.
                With a path it also works after the `with` block.
            wait: False returns once the state is copied, and writes into the run's folder in the background.

        Returns:
            The checkpoint's folder.
        """
        require_location("The checkpoint's path", path)
        if path is not None and not wait:
            raise ConfigurationError("wait=False is for checkpoints in the run's folder. Leave out the path, or wait.")
        if path is not None and self.has_model and not self.is_open:
            self.save_to(path, self._tracked)
            return str(path)
        loop, setup = self._parts("save")
        if path is None and not self._saves:
            raise ConfigurationError("enable_checkpointing is False, so save needs a path.")
        with self._calling("save", needs_model=True), preserved_random_state(self.comm.device):
            loop.note_random_state()
            if path is None or setup.can_train:
                setup.start()
            with loop.saving():
                self.checkpoints.save() if path is None else self.save_to(path, self._tracked)
            if path is None and wait:
                self.checkpoints.wait()
        return str(path or getattr(self.checkpoints.newest, "path", ""))

    def full_state_dict(self, model: nn.Module | None = None) -> dict[str, Any]:
        """On rank 0 a copy of the plain `state_dict()`, unsharded and on the CPU, and `{}` on the other ranks.

        All ranks call it, in the `with` block or after it.

        Args:
            model: One of several models. By default all of them, each under its name.
        """
        with (
            nullcontext() if self.has_model and not self.is_open else self._calling("full_state_dict", needs_model=True)
        ):
            prefix = self._models.prefix_of(model)
            if self.is_open and self.train_state is not None:
                self.engine.settle()
            weights = self.gather_weights()
        return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)} if prefix else weights


def _as_tensor(value: Tensor | float | None) -> Tensor | None:
    return (
        value
        if value is None or isinstance(value, Tensor)
        else torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
    )
