"""How a run is laid out on devices."""

from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DataParallelStrategy, DDPStrategy
from abreast.strategies.registry import register
from abreast.strategies.single import SingleDeviceStrategy

__all__ = ["DDPStrategy", "DataParallelStrategy", "SingleDeviceStrategy", "Strategy", "register"]
