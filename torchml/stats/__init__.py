"""Statistics of labeled samples, pairs and tasks: means, scatters, principal axes, shrinkage."""

from torchml.stats.axes import (
    MAX_SQUARE_FEATURES,
    PrincipalAxes,
    compute_covariance,
    compute_feature_stds,
    compute_principal_axes,
    decompose_scatter,
    estimate_principal_subspace,
    replace_zero_scales,
)
from torchml.stats.moments import (
    ClassMoments,
    compute_between_factor,
    concatenate_buffers,
    get_buffer_capacity,
    select_streaming_shrinkage,
)
from torchml.stats.outliers import (
    estimate_median,
    find_outliers,
    mask_minority_outliers,
    subtract_median_,
)
from torchml.stats.pair_graph import PairGraph, compute_pair_scatter
from torchml.stats.pairs import PairedSamples
from torchml.stats.samples import (
    DeduplicationMode,
    LabeledSamples,
    RegressionSamples,
    WeightedClasses,
    merge_duplicates,
)
from torchml.stats.shrinkage import Shrinkage, ShrinkageAmount, select_shrinkage
from torchml.stats.tasks import MultiTaskSamples, TaskIndices
