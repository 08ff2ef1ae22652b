"""The noise transition matrix: how often each class is mislabeled, and as which class.

Tensors have shape (n_samples, n_candidates), with each sample's label as its first candidate. With
the overall noise rate ε, `ε * relative_rates` is the probability that a sample of the candidate
class gets this sample's label. In the first column, it is the probability that it does not.
"""

import torch
from torch import Tensor

# The weights of the uniform prior, in wrong labels per class, that the likelihood chooses among.
_PRIOR_STRENGTHS = (1, 4, 16, 64, 1e6)
# Some of a class's labels must be correct, or the class would vanish.
_MAX_CLASS_RATE = 0.9


def compute_class_rates(relative_rates: Tensor, noise_rate: float) -> Tensor:
    """Return the noise rate of the class that each sample is labeled as, of shape (n_samples,)."""
    return (relative_rates[:, 0] * noise_rate).clamp_max_(_MAX_CLASS_RATE)


def compute_joint(prior: Tensor, relative_rates: Tensor, noise_rate: float) -> Tensor:
    """Return P(true class, label | x), given `prior`, which is P(true class | x)."""
    joint = (relative_rates * noise_rate).clamp_max_(_MAX_CLASS_RATE).mul_(prior)
    joint[:, 0] = prior[:, 0] * (1 - compute_class_rates(relative_rates, noise_rate))
    joint[:, 0].clamp_min_(1e-300)
    return joint


def compute_posterior(prior: Tensor, relative_rates: Tensor, noise_rate: float) -> Tensor:
    """Return P(true class | label, x), given `prior`, which is P(true class | x)."""
    joint = compute_joint(prior, relative_rates, noise_rate)
    return joint.div_(joint.sum(1, keepdim=True))


class TransitionEstimator:
    """Estimates the relative transition rates.

    Args:
        candidates: Class indices of shape (n_samples, n_candidates).
        scored_mask: The samples that count in the likelihood, of shape (n_samples,).

    Attributes:
        n_classes: The number of classes.
        random_noise_rate: The noise rate at which a label is independent of the true class.
        uniform_rates: The relative rates if wrong labels are drawn from the label distribution.
            Every label is then wrong about equally often, so noise cannot absorb a rare class.
    """

    def __init__(self, candidates: Tensor, scored_mask: Tensor) -> None:
        self._candidates, self._sample_weights = candidates, scored_mask.double()
        frequencies = candidates[:, 0].bincount().double() / len(candidates)
        self.n_classes = len(frequencies)
        self._pair_keys = candidates * self.n_classes + candidates[:, :1]
        if self.n_classes**2 > candidates.numel():
            self._pair_keys = self._pair_keys.unique(return_inverse=True)[1]
        self.random_noise_rate = float(1 - frequencies.dot(frequencies))
        self._uniform_class_rates = (1 - frequencies) / self.random_noise_rate
        label_frequencies = frequencies[candidates[:, :1]].expand_as(candidates)
        self.uniform_rates = label_frequencies / self.random_noise_rate
        self.uniform_rates[:, 0] = self._uniform_class_rates[candidates[:, 0]]

    def estimate_rates(
        self, prior: Tensor, posterior: Tensor, noise_rate: float, tie: float
    ) -> Tensor:
        """Take one EM step, in which each sample's rates come from the other samples' posteriors.

        Args:
            prior: P(true class | x).
            posterior: P(true class | label, x) under the current rates.
            noise_rate: ε.
            tie: The parameter tying of the class noise rates, from 0 (one rate per class) to 1,
                where all equal ε and only the destinations of their wrong labels differ.

        Returns:
            The relative rates, shrunk toward `uniform_rates` by the most likely prior strength.
        """
        posterior = posterior * self._sample_weights.unsqueeze(1)
        flips = posterior.clone()
        flips[:, 0] = 0
        pair_counts = _sum_other_entries(self._pair_keys, flips)
        class_counts = _sum_other_entries(self._candidates, flips)
        pair_counts[:, 0] = class_counts[:, 0]
        class_counts /= self._uniform_class_rates[self._candidates]
        expected_counts = _sum_other_entries(self._candidates, posterior)
        expected_counts *= flips.sum() / self._sample_weights.sum()
        totals = expected_counts.lerp_(class_counts, tie)
        options = [
            pair_counts.add(self.uniform_rates, alpha=strength).div_(totals + strength)
            for strength in _PRIOR_STRENGTHS
        ]
        likelihoods = [compute_joint(prior, option, noise_rate).sum(1) for option in options]
        return options[int((torch.stack(likelihoods).log_() @ self._sample_weights).argmax())]


def _sum_other_entries(keys: Tensor, values: Tensor) -> Tensor:
    """For each entry, sum the values of the other entries with its key."""
    return keys.flatten().bincount(values.flatten()).take(keys).sub_(values).clamp_min_(0)
