"""N-BEATS in darts: a fit, a forecast, and a model that is saved and loaded."""

import numpy as np
from darts import TimeSeries
from darts.models.forecasting.nbeats import NBEATSModel
from results import QUIET, keep

series = TimeSeries.from_values(np.sin(np.arange(90) / 3).astype("float32"))
sizes = {"num_stacks": 1, "num_layers": 1, "layer_widths": 8, "n_epochs": 2, "batch_size": 16}
model = NBEATSModel(8, 4, **sizes, random_state=0, pl_trainer_kwargs=QUIET, optimizer_kwargs={"eps": 1e-4})
model.fit(series[:70], val_series=series[60:])
loss = model.trainer.callback_metrics["val_loss"]
keep(model.model, val_loss=loss, forecast=model.predict(4).values())
