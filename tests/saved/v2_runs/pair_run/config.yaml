# A torchml run whose data and settings have the hash 1253023e595ab1d4d8c409e6f3cb5b91
data:
  path: features.npz
  pairs: pairs.csv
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
  cache: ~/.cache/torchml
  name: digits
  root: data
model:
  backbone: resnet18.a1_in1k
  weights: null
  image_size: null
  features: all
  unfreeze: 0
  rank: null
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
