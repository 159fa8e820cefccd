"""A temporal fusion transformer in pytorch-forecasting: a fit, its best checkpoint, and a prediction."""

import lightning.pytorch as pl
import numpy as np
import pandas as pd
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet
from results import QUIET, keep

pl.seed_everything(0)
frame = pd.DataFrame([{"t": t, "g": str(g), "y": 2 + np.sin(t / 3 + g)} for g in range(3) for t in range(40)])
lengths = {"max_encoder_length": 8, "max_prediction_length": 4}
train = TimeSeriesDataSet(frame[frame.t < 36], "t", "y", ["g"], **lengths, time_varying_unknown_reals=["y"])
val = TimeSeriesDataSet.from_dataset(train, frame, predict=True).to_dataloader(train=False, batch_size=2)
sizes = {"hidden_size": 8, "attention_head_size": 1, "hidden_continuous_size": 4}
model = TemporalFusionTransformer.from_dataset(train, **sizes, optimizer="sgd", learning_rate=0.03)
callbacks = [EarlyStopping("val_loss"), LearningRateMonitor()]
trainer = pl.Trainer(max_epochs=2, gradient_clip_val=0.1, callbacks=callbacks, **QUIET)
trainer.fit(model, train.to_dataloader(train=True, batch_size=16), val)
best = TemporalFusionTransformer.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=False)
keep(model, val_loss=trainer.callback_metrics["val_loss"], forecast=best.predict(val))
