"""The published objectives in NumPy and torch, for evaluating any solver's result."""

import jax
import jax.numpy as jnp
import numpy as np
import pymanopt
import torch
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

jax.config.update("jax_enable_x64", True)


def lmnn_objective(components, x, y, k=3, mu=0.5):
    """Return the mean per target neighbor, with Euclidean target neighbors."""
    z, total = x @ components.T, 0.0
    for label in np.unique(y):
        anchors, negatives = z[y == label], z[y != label]
        targets = NearestNeighbors(n_neighbors=k).fit(x[y == label]).kneighbors()[1]
        to_negatives = cdist(anchors, negatives, "sqeuclidean")
        for to_target in np.square(anchors[:, None] - anchors[targets]).sum(2).T:
            push = np.maximum(1 + to_target[:, None] - to_negatives, 0).sum()
            total += (1 - mu) * to_target.sum() + mu * push
    return total / (k * len(x))


def itml_objective(components, pairs, similar, bounds):
    """Return the objective for the identity prior and γ = 1."""
    d = np.square((pairs[:, 0] - pairs[:, 1]) @ components.T).sum(1)
    r = np.where(similar, np.maximum(d / bounds[0], 1), np.minimum(d / bounds[1], 1))
    divergence = np.square(components).sum() - 2 * np.linalg.slogdet(components)[1]
    return divergence - len(components) + (r - np.log(r) - 1).sum()


class RGMLObjective:
    """The RGML objective over all same-class pairs, within the span of their differences."""

    def __init__(self, x, y, tyler=False, coupling=0.05):
        groups = [x[y == label] for label in np.unique(y)]
        _, values, vectors = np.linalg.svd(np.vstack([g - g.mean(0) for g in groups]), False)
        rank = (values > 1e-10 * values[0]).sum()
        self.span = np.eye(rank) if rank == x.shape[1] else vectors[:rank].T
        self.x, self.groups = x @ self.span, [torch.tensor(g @ self.span) for g in groups]
        self.covariances = torch.stack([g.mT.cov() for g in self.groups])
        self.priors = torch.tensor([len(g) / len(x) for g in groups], dtype=torch.float64)
        self.tyler, self.coupling = tyler, coupling

    def compute_cost(self, matrices):
        """Evaluate the stack (A, A₁, …). Tyler's cost first scales each matrix to determinant 1."""
        dim = matrices.shape[1]
        if self.tyler:
            matrices = matrices / (matrices.logdet() / dim).exp()[:, None, None]
        factors = torch.linalg.cholesky(matrices)
        inverses = torch.linalg.inv(factors[1:])
        if self.tyler:
            distances = (torch.pdist(g @ w.mT) for g, w in zip(self.groups, inverses, strict=True))
            nll = torch.stack([2 * dim * d[d > 0].log().mean() for d in distances])
        else:
            nll = 2 * (inverses @ self.covariances * inverses).sum((1, 2)) + matrices[1:].logdet()
        coupling_cost = (2 * torch.linalg.svdvals(inverses @ factors[0]).log()).square().sum(1)
        return self.priors @ (nll + self.coupling * coupling_cost)

    def evaluate(self, scatter, class_scatter):
        stack = self.span.T @ np.concatenate([scatter[None], class_scatter]) @ self.span
        return float(self.compute_cost(torch.tensor(stack)))

    def minimize(self, sample_pairs):
        """Solve with the authors' optimizer, initialization and limits. Return A and the Aₖ."""
        start = np.concatenate([np.cov(self.x.T)[None], self.covariances.numpy()])
        for matrix in start:
            if np.linalg.cond(matrix) > 1e6:
                matrix += 1e-3 * np.trace(matrix) / len(matrix) * np.eye(len(matrix))
        manifold = pymanopt.manifolds.SymmetricPositiveDefinite(start.shape[1], k=len(start))
        if sample_pairs:
            cost = pymanopt.function.jax(manifold)(self._make_sampled_cost())
        else:
            cost = pymanopt.function.pytorch(manifold)(lambda matrices: self.compute_cost(matrices))
        solver = pymanopt.optimizers.ConjugateGradient(
            max_iterations=1000, min_gradient_norm=1e-3, min_step_size=1e-10, verbosity=0
        )
        point = solver.run(pymanopt.Problem(manifold, cost), initial_point=start).point
        point = self.span @ point @ self.span.T
        return point[0], point[1:]

    def _make_sampled_cost(self):
        """Build the authors' cost: 150·(K − 1) pairs per class, eigendecompositions, and JAX."""
        rng, n_pairs, differences = np.random.default_rng(0), 150 * (len(self.groups) - 1), []
        for group in self.groups:
            first, second = rng.choice(group.numpy(), (2, 2 * n_pairs))
            differences.append((first - second)[(first != second).any(1)][:n_pairs])
        differences, priors = jnp.asarray(np.stack(differences)), self.priors.numpy()

        def compute_sampled_cost(matrices):
            values, vectors = jnp.linalg.eigh(matrices[1:])
            whitening = vectors / jnp.sqrt(values)[:, None]
            q = jnp.square(differences @ whitening).sum(2)
            nll = (values.shape[1] * jnp.log(q) if self.tyler else q).mean(1)
            logs = jnp.log(jnp.linalg.eigvalsh(whitening.mT @ matrices[0] @ whitening))
            return priors @ (nll + jnp.log(values).sum(1) + self.coupling * (logs**2).sum(1))

        return compute_sampled_cost
