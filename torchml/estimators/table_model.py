"""The model that `torchml run` learns from a table."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchml.checks.tensors import convert_tensor_to_numpy
from torchml.datasets.tables.columns import Columns, ReportFunction
from torchml.datasets.tables.targets import Targets
from torchml.estimators.base.metric import MetricEstimator


@dataclass(frozen=True)
class TableModel:
    """A fitted estimator, with the encoding of the table's columns.

    Attributes:
        columns: The feature columns, with their medians and categories.
        estimator: The selected estimator, or None for Euclidean distance. The standardized
            baseline is an `SCM` with a diagonal metric.
        targets: The continuous or multiple label columns, or None for one column of classes.

    Examples:
        >>> model = TableModel(Columns({"mass": 2.0}, {"site": ["north", "south"]}), None)
        >>> model.transform(pd.DataFrame({"site": ["south"], "mass": [3.5]})).tolist()
        [[3.5, 0.0, 1.0]]
    """

    columns: Columns
    estimator: MetricEstimator | None
    targets: Targets | None = None

    def transform(self, table: Any, report: ReportFunction = warnings.warn) -> np.ndarray:
        """Encode and embed a table.

        Args:
            table: A DataFrame, whose columns are matched by name, or an array of shape
                (n_rows, n_columns) if all columns are numeric.
            report: Called with a message for each column with missing values or new categories.

        Returns:
            Embeddings of shape (n_rows, n_components).
        """
        if not isinstance(table, pd.DataFrame):
            values, names = np.asarray(convert_tensor_to_numpy(table)), list(self.columns.medians)
            if values.shape[1:] != (len(names),):
                raise ValueError(f"table must have {len(names)} columns, not shape {values.shape}")
            table = pd.DataFrame(values, columns=names)
        return self.embed(self.columns.encode(table, report))

    def embed(self, rows: np.ndarray) -> np.ndarray:
        """Embed `rows`, the (n_samples, n_features) feature matrix from `columns.encode`."""
        return rows if self.estimator is None else self.estimator.transform(rows)

    def column_shares(self, rows: np.ndarray) -> pd.Series:
        """Return each column's importance for the neighbor ranking, in descending order.

        A change δ in one column of a query adds 2·δᵀMx, and a constant, to its squared distance
        from each sample x. The column's importance is the variance of that term.

        Args:
            rows: Shape (n_rows, n_features), as `columns.encode` returns them.

        Returns:
            Fractions that sum to 1, indexed by column name.
        """
        centered, stop = rows - rows.mean(0), len(self.columns.medians)
        gradients = centered
        if self.estimator is not None:
            gradients = centered @ self.estimator.components_.T @ self.estimator.components_
        variances = np.square(centered[:, :stop]).sum(0) * np.square(gradients[:, :stop]).sum(0)
        variance_by_column = dict(zip(self.columns.medians, variances, strict=True))
        for name, categories in self.columns.categories.items():
            one_hot = slice(stop, stop := stop + len(categories))
            scatters = (x[:, one_hot].T @ x[:, one_hot] for x in (centered, gradients))
            variance_by_column[name] = abs(np.vdot(*scatters))
        importances = pd.Series(variance_by_column).sort_values(ascending=False, kind="stable")
        return importances / (importances.sum() or 1)
