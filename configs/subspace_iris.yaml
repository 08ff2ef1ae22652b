# The shared-subspace report's Iris experiment, with the one-vs-all baselines that it lacked.
job: subspace
subspace:
  data: iris
  repeats: 20
