# A torchml run whose data and settings have the hash bce8631707bc40195ac8a7ec4fb4526b
data:
  path: images
  pairs: null
  test: null
  gallery: null
  group: null
  class_level: auto
  label: null
  ignore: []
  keep: []
  decimal: auto
  holdout: 0.2
  holdout_by: images
  holdout_classes: []
  cache: null
  name: digits
  root: data
model:
  backbone: test_efficientnet
  weights: weights.safetensors
  image_size: 32
  features: all
  unfreeze: 0
  rank: 8
  width: 64
loss:
  name: lmnn
  options: {}
train:
  epochs: null
  lr: null
  weight_decay: 0.01
  batch_size: 128
  rows_per_class: 4
  mixed_precision: null
  seed: 0
