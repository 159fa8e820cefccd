"""The names that strategies had in Lightning 1.x."""

from abreast.backends.horovod.strategy import HorovodStrategy as HorovodPlugin
from abreast.lightning.aliases import refusing
from abreast.lightning.strategies import DDPStrategy as DDPPlugin
from abreast.lightning.strategies import DeepSpeedStrategy as DeepSpeedPlugin
from abreast.strategies import DDPShardedStrategy as DDPShardedPlugin
from abreast.strategies import DDPSpawnStrategy as DDPSpawnPlugin

__all__ = ["DDPPlugin", "DDPShardedPlugin", "DDPSpawnPlugin", "DeepSpeedPlugin", "HorovodPlugin"]

__getattr__ = refusing(
    __name__,
    {
        "AsyncCheckpointIO": "Checkpoints are always written in the background.",
        "MixedPrecision": "Use Trainer(precision=...).",
        "environments": "The cluster is detected.",
    },
)
