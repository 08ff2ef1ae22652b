# A torchml run whose data and settings have the hash c36edbf0d625ca2aab6487694d71d5c7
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
  unfreeze: 1
  rank: 8
  width: 64
loss:
  name: lmnn
  options: {}
train:
  epochs: 2
  lr: 0.0001
  weight_decay: 0.01
  batch_size: 16
  rows_per_class: 4
  mixed_precision: null
  seed: 0
