# torchml run configs/fashion_mnist.yaml
data:
  name: fashion_mnist
  root: data
loss:
  name: rgml
train:
  epochs: 5
  lr: 0.003
