# A torchml run whose data and settings have the hash 61e19c06ffb0a3d54c63f28dcc492cee
data:
  path: table.csv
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
