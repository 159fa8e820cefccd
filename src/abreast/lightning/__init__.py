"""PyTorch Lightning's names on Abreast's Trainer: `import abreast.lightning as L`."""

import sys

from abreast.lightning import callbacks, loggers, plugins, strategies, tuner, utilities
from abreast.lightning.aliases import answer_to_lightnings_paths, refusing
from abreast.lightning.callbacks import Callback
from abreast.lightning.checkpoints import read_checkpoint
from abreast.lightning.ckpt_export import VERSION as _VERSION
from abreast.lightning.data import LightningDataModule
from abreast.lightning.module import LightningModule
from abreast.lightning.trainer import Trainer
from abreast.lightning.utilities import seed_everything

__all__ = [
    "Callback",
    "LightningDataModule",
    "LightningModule",
    "Trainer",
    "callbacks",
    "loggers",
    "plugins",
    "pytorch",
    "read_checkpoint",
    "seed_everything",
    "strategies",
    "tuner",
    "utilities",
]

pytorch = core = sys.modules[__name__]
__version__ = _VERSION
__getattr__ = refusing(__name__, {"Fabric": "Use the Trainer, with manual optimization.", "cli": "Use `abreast fit`."})
answer_to_lightnings_paths()
