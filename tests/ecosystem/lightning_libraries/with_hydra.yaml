model:
  _target_: __main__.Net
  net: {_target_: torch.nn.Linear, in_features: 4, out_features: 2}
  optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.05}
trainer:
  _target_: lightning.pytorch.trainer.Trainer
  accelerator: cpu
  max_epochs: 3
  enable_progress_bar: false
  default_root_dir: ${hydra:runtime.output_dir}
  logger: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: "${hydra:runtime.output_dir}"}
  callbacks:
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      dirpath: ${hydra:runtime.output_dir}/checkpoints
      monitor: val/accuracy
      mode: max
      save_last: true
    - {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/accuracy, mode: max, patience: 9}
