"""The noise model, which fits the scorers' weights and the label noise by maximum likelihood.

A sample's true class follows a softmax of the weighted scores. With probability ε its label then
flips to another class, as `transitions` describes. The scores are leave-one-out, so where classes
overlap they are as uncertain as for a new sample.
"""

from math import log
from typing import NamedTuple

import torch
from torch import Tensor

from torchml.label_noise import transitions
from torchml.label_noise.scorers import MAX_EXHAUSTIVE_CLASSES, ClassScores
from torchml.solvers.lbfgs import LBFGS

# Only six parameters are fitted, so more samples would only cost time.
_MAX_FIT_SAMPLES = 3000
# Bounds the time spent on a flat likelihood.
_MAX_STEPS = 30
# The Beta prior on ε, in wrong and correct labels. It only matters for tiny datasets.
_PRIOR_WRONG_COUNT, _PRIOR_CORRECT_COUNT = 0.2, 5
# The noiseless model allows this rate, so that one outlier cannot flatten every score.
_MIN_NOISE_RATE = 1e-4
# The initial ε, and the change in ε under which the fit stops.
_INITIAL_NOISE_RATE, _NOISE_RATE_TOL = 0.05, 0.005
# Under full overlap, learned transitions must beat uniform ones by this log-likelihood per wrong
# label. A lower gain takes confusable classes for label noise, and a higher one misses real flips
# between similar classes.
_MIN_TRANSITION_GAIN = 0.8
# The separation of one Gaussian that is cut through its mean, and that of two Gaussians about four
# standard deviations apart.
_FULL_OVERLAP_SEPARATION, _NO_OVERLAP_SEPARATION = 2.35, 3.7


class NoiseEstimate(NamedTuple):
    """A fitted noise model and its posterior.

    Attributes:
        weights: The scorers' weights, of shape (n_scorers,).
        noise_rate: ε.
        log_likelihood: The log-likelihood of the labels.
        confidence: The probability that each label is the true class, of shape (n,).
        alternatives: Each sample's most probable other class, of shape (n,).
        scores: The scores that the model was fitted to.
    """

    weights: Tensor
    noise_rate: float
    log_likelihood: float
    confidence: Tensor
    alternatives: Tensor
    scores: ClassScores


class NoiseModel:
    """Fits noise estimates to one set of scores.

    Args:
        scores: Leave-one-out scores of the training samples.
        prior_weights: The log-weights have a unit-variance Gaussian prior around the log of these.
        scored_mask: The samples that count in the likelihood. The others keep confidence 1.
    """

    def __init__(self, scores: ClassScores, prior_weights: Tensor, scored_mask: Tensor) -> None:
        self._scores, self._prior_weights, self._scored_mask = scores, prior_weights, scored_mask
        self._transitions = transitions.TransitionEstimator(scores.candidates, scored_mask)
        n_classes, log_priors = self._transitions.n_classes, scores.log_priors.clone()
        if n_classes > MAX_EXHAUSTIVE_CLASSES:
            log_priors[:, -1] += log(n_classes)  # The random candidate represents all the others.
        self._corrected_scores = scores._replace(log_priors=log_priors)
        indices = scored_mask.nonzero()[:, 0]
        self._fit_indices = indices = indices[:: len(indices) // _MAX_FIT_SAMPLES + 1]
        self._fit_scores = ClassScores(*(tensor[indices] for tensor in self._corrected_scores))
        self._max_noise_rate = 0.9 * self._transitions.random_noise_rate

    def fit_noiseless(self) -> NoiseEstimate:
        """Fit the weights under the assumption that every label is correct."""
        rates = self._transitions.uniform_rates
        weights, _ = self._maximize_likelihood(rates, self._prior_weights, _MIN_NOISE_RATE, False)
        return self._create_estimate(rates, weights, _MIN_NOISE_RATE)._replace(noise_rate=0.0)

    def fit_noisy(self, initial: NoiseEstimate) -> NoiseEstimate:
        """Fit the weights, the noise rate and the transitions, starting from `initial`."""
        weights, noise_rate = initial.weights, initial.noise_rate
        if not noise_rate:  # There are no wrong labels to learn the transitions from yet.
            return self._fit_uniform(weights, min(_INITIAL_NOISE_RATE, self._max_noise_rate / 2))
        rates = self._transitions.uniform_rates
        for _ in range(2):
            prior = self._scores.compute_probabilities(weights)
            overlap, previous_rate = self._estimate_overlap(weights), noise_rate
            for _ in range(2):
                posterior = transitions.compute_posterior(prior, rates, noise_rate)
                rates = self._transitions.estimate_rates(prior, posterior, noise_rate, overlap)
            weights, noise_rate = self._maximize_likelihood(rates, weights, noise_rate)
            if abs(noise_rate - previous_rate) < _NOISE_RATE_TOL:
                break
        estimate = self._create_estimate(rates, weights, noise_rate)
        if not overlap:
            return estimate
        # Confusable classes look like flips between them, so those must clearly improve the fit.
        uniform = self._fit_uniform(weights, noise_rate)
        min_gain = overlap * _MIN_TRANSITION_GAIN * noise_rate * len(rates)
        return estimate if estimate.log_likelihood > uniform.log_likelihood + min_gain else uniform

    def fit_sharpened(self, initial: NoiseEstimate) -> NoiseEstimate:
        """Fit the noise rate and the transitions, with 3 * `initial.weights` (low temperature)."""
        weights, noise_rate = 3 * initial.weights, 2 * _INITIAL_NOISE_RATE
        rates, overlap = self._transitions.uniform_rates, self._estimate_overlap(weights)
        prior = self._scores.compute_probabilities(weights)
        for _ in range(4):
            posterior = transitions.compute_posterior(prior, rates, noise_rate)
            noise_rate = 1 - float(posterior[self._scored_mask, 0].mean())
            noise_rate = min(max(noise_rate, 0.01), 0.9 * self._max_noise_rate)
            rates = self._transitions.estimate_rates(prior, posterior, noise_rate, overlap)
        return self._create_estimate(rates, weights, noise_rate)

    def _fit_uniform(self, weights: Tensor, noise_rate: float) -> NoiseEstimate:
        rates = self._transitions.uniform_rates
        return self._create_estimate(rates, *self._maximize_likelihood(rates, weights, noise_rate))

    def _estimate_overlap(self, weights: Tensor) -> float:
        """Return the median class's overlap, or 0 if there are too few classes for a median."""
        if self._transitions.n_classes <= MAX_EXHAUSTIVE_CLASSES:
            return 0
        separations, _ = compute_class_separations(self._scores, weights)
        return convert_to_overlap(float(separations.median()))

    def _create_estimate(self, rates: Tensor, weights: Tensor, noise_rate: float) -> NoiseEstimate:
        scores, mask = self._scores, self._scored_mask
        corrected_prior = self._corrected_scores.compute_probabilities(weights)
        likelihoods = transitions.compute_joint(corrected_prior, rates, noise_rate).sum(1)
        prior = scores.compute_probabilities(weights)
        posterior = transitions.compute_posterior(prior, rates, noise_rate)
        alternatives = scores.candidates[:, 1:].gather(1, posterior[:, 1:].argmax(1)[:, None])[:, 0]
        log_likelihood = float(likelihoods.log()[mask].sum())
        confidence = posterior[:, 0].where(mask, 1)
        return NoiseEstimate(weights, noise_rate, log_likelihood, confidence, alternatives, scores)

    def _maximize_likelihood(
        self, rates: Tensor, weights: Tensor, noise_rate: float, fit_noise_rate: bool = True
    ) -> tuple[Tensor, float]:
        """Optimize the weights and optionally the noise rate, with the relative `rates` fixed."""
        scores, rates = self._fit_scores, rates[self._fit_indices]
        n_samples, log_densities = len(rates), scores.log_densities.flatten(0, 1)
        max_rate = self._max_noise_rate if fit_noise_rate else 1

        def compute_loss_and_grad(params: Tensor) -> tuple[float, Tensor]:
            # `params` holds the log-weights, and then the logit of `noise_rate / max_rate`.
            weights, log_ratios = params[:-1].exp(), params[:-1] - self._prior_weights.log()
            fraction = min(max(float(params[-1].sigmoid()), 1e-12), 1 - 1e-12)
            prior, rate = scores.compute_probabilities(weights), max_rate * fraction
            joint = transitions.compute_joint(prior, rates, rate)
            likelihoods = joint.sum(1, keepdim=True)
            posterior = joint.div_(likelihoods)
            loss = float(log_ratios.dot(log_ratios) / 2 - likelihoods.log_().sum())
            loss -= _PRIOR_WRONG_COUNT * log(rate) + _PRIOR_CORRECT_COUNT * log(1 - rate)
            class_rates = transitions.compute_class_rates(rates, rate)
            rate_grad = float((posterior[:, 0] / (1 - class_rates)).sum()) - n_samples
            rate_grad += _PRIOR_CORRECT_COUNT * rate / (1 - rate) - _PRIOR_WRONG_COUNT
            rate_grad *= (1 - fraction) * fit_noise_rate
            weight_grad = prior.sub_(posterior).view(-1) @ log_densities * weights + log_ratios
            return loss, torch.cat([weight_grad, params.new_tensor([rate_grad])])

        params = torch.cat([weights.log(), weights.new_tensor([noise_rate / max_rate]).logit(1e-6)])
        optimizer = LBFGS(compute_loss_and_grad, params, 4 / (n_samples + 10), max_step_norm=1.5)
        for _ in range(_MAX_STEPS):
            previous_loss = optimizer.value
            if not optimizer.step() or previous_loss - optimizer.value < 0.01 + 1e-5 * n_samples:
                break
        return optimizer.point[:-1].exp(), max_rate * float(optimizer.point[-1].sigmoid())


def compute_class_separations(scores: ClassScores, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Measure how far the samples predicted as each class lie from its decision boundary.

    A sample's margin is the difference between its two largest logits. A class's separation is the
    mean of the margins' square roots over their standard deviation. The root keeps a few very
    large margins from dominating.

    Args:
        scores: The leave-one-out scores.
        weights: The scorers' weights, of shape (n_scorers,).

    Returns:
        The separations, of shape (n_classes,), which are 0 for a class with under three
        predictions, and the predicted class indices, of shape (n_samples,).
    """
    top_logits, top_indices = scores.compute_logits(weights).topk(2)
    predictions = scores.candidates.gather(1, top_indices[:, :1])[:, 0]
    margins = (top_logits[:, 0] - top_logits[:, 1]).sqrt()
    n_classes = int(scores.candidates[:, 0].max()) + 1
    counts, sums, squares = (predictions.bincount(margins**power, n_classes) for power in range(3))
    means = sums / counts
    separations = means / (squares / counts - means**2).clamp_min(1e-12).sqrt()
    return separations.where(counts > 2, 0), predictions


def convert_to_overlap(separation: float) -> float:
    """Map a separation to [0, 1], where 0 is well separated and 1 is a single cluster."""
    span = _NO_OVERLAP_SEPARATION - _FULL_OVERLAP_SEPARATION
    return min(max((_NO_OVERLAP_SEPARATION - separation) / span, 0), 1)
