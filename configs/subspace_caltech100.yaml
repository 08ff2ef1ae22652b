# Every Caltech category as a task, on ResNet-18 features.
job: subspace
data:
  root: data # It needs data/caltech101, with a subfolder of images for each category.
subspace:
  data: caltech101
  features: resnet18
  repeats: 1
  one_vs_all: false
