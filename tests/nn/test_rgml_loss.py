import copy

import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn.datasets import load_digits, load_wine
from torch.testing import assert_close

from torchml.manifolds import SPD, PositiveDiagonal
from torchml.nn import Mahalanobis, RGMLLoss
from torchml.optim import RiemannianAdamW


def apply_spectral(function, matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * function(values) @ vectors.T


def solve_reference(x, y, likelihood, coupling=0.05):
    """A⁻¹ at the minimum of the published objective, by Riemannian gradient descent in NumPy."""
    p, class_fractions = x.shape[1], np.bincount(y) / len(y)
    differences = []
    for samples in (x[y == k] for k in range(len(class_fractions))):
        first, second = np.triu_indices(len(samples), 1)
        differences.append(samples[first] - samples[second])
    shared = np.cov(np.concatenate(differences).T)
    if likelihood == "tyler":
        shared /= np.linalg.det(shared) ** (1 / p)
    class_matrices = [shared] * len(class_fractions)

    def take_step(point, gradient):
        """`gradient` gives the whitened gradient from the inverse root of the point."""
        root = apply_spectral(np.sqrt, point)
        direction = gradient(np.linalg.inv(root))
        return root @ apply_spectral(np.exp, -0.5 * direction) @ root, np.linalg.norm(direction)

    def compute_class_gradient(whiten, delta):
        whitened = delta @ whiten
        weights = p / (whitened**2).sum(1) if likelihood == "tyler" else 1
        fit = np.eye(p) - whitened.T * weights @ whitened / len(whitened)
        return fit - 2 * coupling * apply_spectral(np.log, whiten @ shared @ whiten)

    def compute_shared_gradient(whiten):
        logs = [apply_spectral(np.log, whiten @ a @ whiten) for a in class_matrices]
        return -np.average(logs, axis=0, weights=class_fractions)

    for _ in range(1000):
        updates = [
            take_step(a, lambda whiten, delta=delta: compute_class_gradient(whiten, delta))
            for a, delta in zip(class_matrices, differences, strict=True)
        ]
        class_matrices = [a for a, _ in updates]
        shared, shared_norm = take_step(shared, compute_shared_gradient)
        if max(shared_norm, *(norm for _, norm in updates)) < 1e-7:
            return np.linalg.inv(shared)
    raise AssertionError("the reference solver did not converge")


@pytest.mark.parametrize("likelihood", ["gaussian", "tyler"])
@pytest.mark.parametrize(("scaled", "steps"), [(True, 250), (False, 700)], ids=["scaled", "raw"])
def test_published_form_reaches_reference_minimizer_on_wine(likelihood, scaled, steps):
    x, y = (array[::2] for array in load_wine(return_X_y=True))
    x = x / x.std(0) if scaled else x
    layer = Mahalanobis(13, unit_det=likelihood == "tyler")
    loss = RGMLLoss(3, 13, likelihood, contrastive=False)
    optimizer = RiemannianAdamW([*layer.parameters(), *loss.parameters()], lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    features, labels = torch.tensor(x).float(), torch.tensor(y)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(layer(features), labels).backward()
        optimizer.step()
        schedule.step()
    ratios = scipy.linalg.eigvalsh(layer.metric().detach(), solve_reference(x, y, likelihood))
    assert np.linalg.norm(np.log(ratios)) < 0.01


@pytest.mark.parametrize("likelihood", ["student", "gaussian", "tyler"])
@pytest.mark.parametrize("contrastive", [True, False])
def test_diagonal_matrices_give_equal_loss_in_both_structures(likelihood, contrastive, blobs):
    full, diagonal = (
        RGMLLoss(4, 6, likelihood, contrastive=contrastive, structure=structure)
        for structure in ("full", "diagonal")
    )
    diagonal.class_scatter.data.uniform_(0.5, 2)
    full.class_scatter.data = diagonal.class_scatter.detach().diag_embed()
    assert_close(full(*blobs), diagonal(*blobs))


def test_coupling_is_squared_riemannian_distance(blobs, random_spd):
    weak, strong = RGMLLoss(4, 6, coupling=1), RGMLLoss(4, 6, coupling=2)
    scatter = weak.class_scatter.data = strong.class_scatter.data = random_spd(4, 6).float()
    assert_close(strong(*blobs) - weak(*blobs), SPD().dist2(torch.eye(6), scatter).mean())


@pytest.mark.parametrize("structure", ["full", "diagonal"])
@pytest.mark.parametrize("sparse", [False, True])
def test_absent_classes_are_not_updated(structure, sparse, blobs, fit):
    x, y = blobs
    layer, loss = Mahalanobis(6), RGMLLoss(4, 6, structure=structure, sparse=sparse)
    optimizer = RiemannianAdamW([*layer.parameters(), *loss.parameters()], lr=0.01)
    fit(layer, loss, x, y, count=3, optimizer=optimizer)
    before = loss.class_scatter.clone()
    fit(layer, loss, x[y < 2], y[y < 2], count=3, optimizer=optimizer)
    assert (loss.class_scatter != before).flatten(1).any(1).tolist() == [True, True, False, False]
    assert loss.class_scatter.grad.is_sparse == sparse


def test_sparse_and_dense_gradients_train_equally(blobs, fit):
    dense, sparse = (fit(Mahalanobis(6), RGMLLoss(9, 6, sparse=s), *blobs) for s in (False, True))
    assert dense == pytest.approx(sparse)


def test_state_is_small_for_ten_thousand_classes(fit):
    layer, loss = Mahalanobis(512), RGMLLoss(10_000, 512)
    optimizer = RiemannianAdamW([*layer.parameters(), *loss.parameters()])
    values = fit(layer, loss, torch.randn(64, 512), 600 * (torch.arange(64) // 4), 3, 0, optimizer)
    assert values[-1] < values[0]
    state = [loss.class_scatter, *optimizer.state[loss.class_scatter].values()]
    assert sum(tensor.nbytes for tensor in state) < 100e6


def test_structure_is_selected_and_follows_loaded_state(blobs, fit):
    assert [RGMLLoss(*size).structure for size in [(3, 13), (500, 128)]] == ["full", "diagonal"]
    saved, loaded = RGMLLoss(4, 6, structure="diagonal"), RGMLLoss(4, 6)
    fit(Mahalanobis(6), saved, *blobs, count=3)
    layer = Mahalanobis(6)
    optimizer = RiemannianAdamW([*layer.parameters(), *loaded.parameters()], lr=0.01)
    loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
    assert loaded.structure == "diagonal"
    assert isinstance(loaded.class_scatter.manifold, PositiveDiagonal)
    assert fit(layer, loaded, *blobs, optimizer=optimizer) == fit(Mahalanobis(6), saved, *blobs)
    with pytest.raises(ValueError, match="are diagonal, but"):
        RGMLLoss(4, 6, structure="full").load_state_dict(saved.state_dict())


@pytest.mark.parametrize("structure", ["full", "diagonal"])
def test_non_spd_class_matrix_error_names_the_optimizer(structure, blobs):
    loss = RGMLLoss(4, 6, structure=structure)
    loss.class_scatter.data[2] *= -1
    with pytest.raises(ValueError, match="RiemannianAdamW"):
        loss(*blobs)


def test_invalid_labels_and_dimensions_raise(blobs):
    x, y = blobs
    with pytest.raises(ValueError, match="label 3 is out of range for num_classes=3"):
        RGMLLoss(3, 6)(x, y)
    with pytest.raises(ValueError, match="label -1 is out of range"):
        RGMLLoss(4, 6)(x, y - 1)
    with pytest.raises(ValueError, match="embedding_size=5"):
        RGMLLoss(4, 5)(x, y)


@pytest.mark.parametrize("options", [{"likelihood": "t"}, {"structure": "low"}, {"coupling": 0}])
def test_invalid_options_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RGMLLoss(4, 6, **options)


@pytest.mark.parametrize(
    ("likelihood", "density"),
    [
        ("gaussian", lambda q: (-12 * q).exp()),
        ("student", lambda q: (q + 0.05) ** -8),
        ("tyler", lambda q: (q + 1e-4) ** -8),
    ],
)
def test_contrastive_form_matches_its_formula(likelihood, density, random_spd):
    z, y = torch.randn(9, 3, dtype=torch.float64), torch.tensor([0, 0, 0, 0, 1, 1, 2, 2, 3])
    loss = RGMLLoss(4, 3, likelihood)
    scatter = loss.class_scatter.data = random_spd(4, 3)
    delta = z[:, None] - z
    q = torch.einsum("ijp,ipq,ijq->ij", delta, scatter.inverse()[y], delta)
    terms = []
    for i, densities in enumerate(density(q / q.mean())[:8]):
        positives = densities[(y == y[i]) & (torch.arange(9) != i)].pow(1 / 8).mean() ** 8
        hinge = (np.e**3 * densities[y != y[i]].sum() / positives).log1p()
        coupling = torch.linalg.eigvalsh(scatter[y[i]]).log().square().sum()
        terms.append(4 * (hinge / 4).log1p() + 0.05 * coupling)
    assert_close(loss(z, y), sum(terms) / 8)


@pytest.mark.parametrize("likelihood", ["student", "gaussian", "tyler"])
def test_published_form_trains_on_constant_features(likelihood, fit):
    x, y = (torch.tensor(array[:300]) for array in load_digits(return_X_y=True))
    loss = RGMLLoss(10, 64, likelihood, contrastive=False, structure="full")
    values = fit(Mahalanobis(64), loss, x.float(), y, count=25, lr=0.3)
    assert values[-1] < values[0]


@pytest.mark.parametrize("sparse", [False, True])
def test_unlabeled_batch_updates_no_class(sparse, blobs, fit):
    x, y = blobs
    loss = RGMLLoss(4, 6, sparse=sparse)
    assert fit(Mahalanobis(6), loss, x, torch.full_like(y, -100), count=2) == [0, 0]
    assert loss.class_scatter.equal(torch.eye(6).expand(4, 6, 6))
