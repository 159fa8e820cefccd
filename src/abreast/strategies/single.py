"""One process on one device."""

from torch import nn

from abreast.config import Job, Settings
from abreast.distributed import groups
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError, warn
from abreast.launch import local_job
from abreast.launch.detect import outside_job
from abreast.strategies.base import Strategy
from abreast.strategies.devices import count_of


class SingleDeviceStrategy(Strategy):
    """Runs in one process on one device, even inside a larger job. It takes the arguments of `Strategy`.

    Examples:
        >>> abreast.Trainer(strategy=abreast.strategies.SingleDeviceStrategy()).world_size
        1
    """

    name = "single"

    def locate(self, settings: Settings, module: nn.Module | None) -> Job:
        for name in "devices", "num_nodes":
            if count_of(self._asked.get(name)) not in (None, 1):
                raise ConfigurationError(
                    f"strategy='single' uses one device, but {name}={self._asked[name]}. "
                    f"Use strategy='ddp', or leave {name} out."
                )
        around = outside_job(None, groups.existing_job())
        # Each process of a larger job keeps to its own GPU.
        return Job(local_rank=around.local_rank if around and not isinstance(self._asked.get("devices"), tuple) else 0)

    def connect(self, job: Job, settings: Settings) -> Communicator:
        around = outside_job(None, groups.existing_job())
        if around is not None and around.world_size > 1 and around.rank == 0 and local_job.current() is None:
            warn(f"strategy='single' inside a job of {around.world_size} ranks: each of them runs by itself.")
        return super().connect(job, settings)
