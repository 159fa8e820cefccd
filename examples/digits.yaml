# From the repository's root: abreast fit --config examples/digits.yaml --trainer.devices 2
model:
  class_path: examples.digits.Classifier
  init_args:
    lr: 0.01
data:
  class_path: examples.digits.Digits
trainer:
  global_batch_size: 64
  max_epochs: 8
  seed: 0
  callbacks:
    - class_path: EarlyStopping
      init_args:
        monitor: val_loss
