"""A classifier in pytorch-tabular, with its default early stopping and reload of the best checkpoint."""

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig
from results import keep

frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=list("abc"))
frame["y"] = (frame.a > 0).astype(int)
model = TabularModel(
    data_config=DataConfig(target=["y"], continuous_cols=list("abc")),
    model_config=CategoryEmbeddingModelConfig(task="classification", layers="8", batch_norm_continuous_input=False),
    optimizer_config=OptimizerConfig(optimizer_params={"eps": 1e-4}),
    trainer_config=TrainerConfig(max_epochs=2, batch_size=16, accelerator="cpu", progress_bar="none"),
)
model.fit(frame[:75], frame[75:])
keep(model.model, **model.evaluate(frame[75:], verbose=False)[0])
