"""Exact search on a CPU, which rules out most embeddings by a bound from their 8-bit codes.

One pass over the shuffled gallery keeps the bounds above a provisional threshold, which is
estimated again whenever the number of embeddings seen has doubled. The k embeddings with the
highest bounds then give a true threshold: the lowest of their exact scores. If the provisional
threshold was higher than that, the query is searched in full.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchml.private_api.torch_internals import has_cpu_vnni, multiply_int8, prepare_int8_linear
from torchml.search.candidates import CandidateSearch
from torchml.search.exclusions import Exclusions
from torchml.search.neighbors import iterate_slices

_HAS_INT8_KERNELS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
# VNNI is the AVX-512 extension for 8-bit dot products with 32-bit accumulation.
_HAS_VNNI = torch.backends.cpu.get_cpu_capability() == "AVX512" and has_cpu_vnni()
# Below any of these, the faster product saves less than the candidates cost.
_MIN_GALLERY_SIZE, _MIN_DIM, _MIN_GALLERY_SIZE_PER_NEIGHBOR = 8192, 16, 256
# Without VNNI, fewer queries than this need a higher dimension to amortize packing the codes.
_MIN_QUERY_COUNT, _FEW_QUERY_DIM = 8, 48
# Ranking a candidate costs about as much as the products with this many embeddings.
_CANDIDATE_COST = 48
# Bounds are first compared as the maxima of groups of this size.
_GROUP_SIZE = 8
# A tile of products should fit in the cache.
_TILE_NUMEL = 2**20
# Covers float32 rounding, as a fraction of a squared norm.
_ROUNDING_TOLERANCE = 1e-5


class QuantizedSearch(CandidateSearch):
    """Finds the same neighbors as `ExactSearch`, and faster in a large gallery on an x86 CPU."""

    def should_use_candidates(self, query_count: int, k: int) -> bool:
        count, dim = self.embeddings.shape
        has_kernels = _HAS_INT8_KERNELS and bool(torch.backends.mkldnn.enabled)
        min_count = max(_MIN_GALLERY_SIZE, _MIN_GALLERY_SIZE_PER_NEIGHBOR * k)
        min_dim = _MIN_DIM if _HAS_VNNI or query_count >= _MIN_QUERY_COUNT else _FEW_QUERY_DIM
        return has_kernels and self.embeddings.is_cpu and count >= min_count and dim >= min_dim

    def find_candidates(self, queries: Tensor, k: int, excluded: Exclusions) -> Tensor:
        """Return a superset of each query's k nearest, padded with -1, or only -1 if unresolved."""
        standardized, order = self.standardize(queries).float(), self._gallery.order.numpy()
        positions, bounds, provisional = self._gallery.scan(standardized, k, excluded)
        query_indices = (positions % len(queries)).astype(np.int16)  # NumPy sorts these by radix.
        by_query = query_indices.argsort(kind="stable")
        counts = np.bincount(query_indices, minlength=len(queries))
        indices, bounds = order[positions[by_query] // len(queries)], bounds[by_query]

        columns = _split_and_pad(bounds, counts, k, -np.inf).topk(k, sorted=False).indices
        top_indices = _split_and_pad(indices, counts, k, 0).gather(1, columns)
        radii = self.compute_distances(queries, top_indices).amax(1) / self.scale
        squared_norms = (1 - _ROUNDING_TOLERANCE) * standardized.square().sum(1)
        thresholds = (squared_norms - radii.square()).float().numpy() / 2

        keep_mask = bounds >= thresholds.repeat(counts)
        candidate_counts = np.bincount(query_indices[by_query[keep_mask]], minlength=len(queries))
        is_resolved = (counts >= k) & (provisional <= thresholds)
        is_resolved &= candidate_counts < len(order) / _CANDIDATE_COST
        keep_mask &= is_resolved.repeat(counts)
        return _split_and_pad(indices[keep_mask], candidate_counts * is_resolved, k, -1)

    @cached_property
    def _gallery(self) -> "_QuantizedGallery":
        return _QuantizedGallery(self)


class _QuantizedGallery:
    """A search's standardized embeddings g in random order, rounded to g̃ = step · (8-bit codes)."""

    def __init__(self, search: CandidateSearch) -> None:
        count, dim = search.embeddings.shape
        self.order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        self.inverse_order = self.order.argsort()
        # Without VNNI, sums of two products saturate at 16 bits, so these codes get only 7.
        max_code, self.zero_point = (127, 0) if _HAS_VNNI else (64, 64)
        shape = count + -count % _GROUP_SIZE, dim
        self.codes = torch.zeros(shape, dtype=torch.int8 if _HAS_VNNI else torch.uint8)
        self.steps, self.errors, self.norms = torch.zeros(3, shape[0], 1, dtype=torch.float32)
        for block in iterate_slices(count, _TILE_NUMEL // 4 // dim + 1):
            values = search.standardize(search.embeddings[self.order[block]]).float()
            self.steps[block] = values.abs().amax(1, keepdim=True).clamp_min_(1e-15) / max_code
            codes, self.errors[block, 0] = _quantize_embeddings(values, self.steps[block])
            self.codes[block], self.norms[block, 0] = codes + self.zero_point, values.norm(dim=1)
        self.offsets = self.norms.square().mul_(_ROUNDING_TOLERANCE - 0.5)
        self.offsets[count:] = -torch.inf

    def scan(self, queries: Tensor, k: int, excluded: Exclusions) -> tuple[np.ndarray, ...]:
        """Bound the scores q·g − ‖g‖²/2 from above, by q·g ≤ q̃·g̃ + ‖q̃‖‖g − g̃‖ + ‖q − q̃‖‖g‖.

        Returns:
            The flat positions in an (n_gallery, n_queries) matrix of the bounds that reach their
            query's provisional threshold; those bounds; and the thresholds, of shape (n_queries,).
        """
        excluded = excluded.permute_gallery(self.order, self.inverse_order)
        step = queries.abs().amax().clamp_min(1e-15) / 127
        codes, errors = _quantize_embeddings(queries, step)
        max_norm, max_error = (queries.norm(dim=1) + errors).amax(), errors.amax()
        # An upper bound on the quantization error of the products with each embedding.
        slack = (self.errors * max_norm).addcmul_(self.norms, max_error)
        steps, offsets = self.steps * step, self.offsets + slack
        codes, count = codes.to(torch.int8).contiguous(), len(self.order)
        linear = None if _HAS_VNNI else prepare_int8_linear(codes, self.zero_point)

        results, tile_size = [], _TILE_NUMEL // len(queries) // _GROUP_SIZE * _GROUP_SIZE
        for tile_count, tile in enumerate(iterate_slices(len(steps), tile_size), 1):
            inputs = self.codes[tile]
            bounds = linear(inputs) if linear else multiply_int8(inputs, codes.mT).float()
            bounds.mul_(steps[tile]).add_(offsets[tile])
            excluded.mask_scores_(bounds[: count - tile.start].mT, tile.start)
            maxima = bounds.view(_GROUP_SIZE, -1).amax(0).view(-1, len(queries))
            if tile_count == 1:
                best_scores = torch.full_like(maxima, -torch.inf)
                thresholds = np.full(len(queries), -np.inf, np.float32)
            if tile_count == 1 or 2 * tile.stop <= count:
                # A score seldom lies a tenth of its group's largest slack below its approximation.
                group_slack = slack[tile].view(_GROUP_SIZE, -1, 1).amax(0)
                best_scores.clamp_min_(maxima.sub(group_slack, alpha=1.1))
                if tile_count.bit_count() == 1:
                    estimates = _estimate_thresholds(best_scores, k * tile.stop / count)
                    thresholds = np.maximum(thresholds, estimates)
                    # NaN sends a query to the full search if too many groups reach its threshold.
                    hit_fractions = (maxima.numpy() >= thresholds).mean(0)
                    thresholds[hit_fractions > max(0.75 / tile_count, 0.25)] = np.nan
            positions, values = _select_bounds(bounds.numpy(), maxima.numpy(), thresholds)
            results.append((positions + tile.start * len(queries), values))
            if np.isnan(thresholds).all():
                break
            del bounds  # The next tile reuses this memory.
        return *map(np.concatenate, zip(*results, strict=True)), thresholds


def _estimate_thresholds(scores: Tensor, expected_count: float) -> np.ndarray:
    """Return a score below each query's k-th, except for about one query in 10,000.

    Args:
        scores: Scores of a random sample of the gallery, of shape (n_scores, n_queries).
        expected_count: The expected number of a query's k nearest in that sample.
    """
    # The count is about Poisson: add 3.5 standard deviations, and 3.5 more for a small mean.
    if (rank := int(expected_count + 3.5 * expected_count**0.5 + 3.5)) > len(scores):
        return np.full(scores.shape[1], -np.inf, np.float32)
    return np.sort(scores.mT.contiguous().numpy())[:, -rank]


def _select_bounds(
    bounds: np.ndarray, maxima: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat positions and the values of the `bounds` that reach their threshold."""
    groups = np.flatnonzero(maxima >= thresholds)
    members = bounds.reshape(_GROUP_SIZE, -1).take(groups, 1)
    hits = np.flatnonzero(members >= thresholds[groups % len(thresholds)])
    return hits // len(groups) * maxima.size + groups[hits % len(groups)], members.take(hits)


def _quantize_embeddings(embeddings: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest multiples of `step` as codes, and the norm of each embedding's error."""
    codes = (embeddings / step).round_()
    return codes, embeddings.addcmul(codes, step, value=-1).norm(dim=1)


def _split_and_pad(values: np.ndarray, counts: np.ndarray, min_length: int, fill: float) -> Tensor:
    """Return a matrix whose i-th row starts with the next `counts[i]` of `values`."""
    mask = np.arange(max(min_length, counts.max())) < counts[:, None]
    padded = np.full(mask.shape, fill, values.dtype)
    padded[mask] = values
    return torch.from_numpy(padded)
