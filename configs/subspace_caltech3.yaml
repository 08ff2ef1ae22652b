# The report's image experiment: the first three Caltech categories at 10 principal components.
job: subspace
data:
  root: data # It needs data/caltech101, with a subfolder of images for each category.
subspace:
  data: caltech101
  classes: 3
  features: pixels
  pca: 10
  repeats: 20
