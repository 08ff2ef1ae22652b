"""The full-batch LMNN solver: L-BFGS on an active set of impostors.

A target neighbor is one of the k nearest same-class samples. An impostor is a sample of another
class whose squared distance is less than that of a target neighbor plus the margin.
"""
