"""Matrix functions on SPD matrices, with gradients that stay finite."""

from torchml.linalg.factor import (
    cholesky,
    invert_triangular,
    require_positive,
    triangularize_factor,
)
from torchml.linalg.precision import disable_autocast, promote_to_float32
from torchml.linalg.products import add_transpose, congruence, matmul, precise_matmul, symmetrize
from torchml.linalg.spectral import absm, expm, logm, sqrtm
