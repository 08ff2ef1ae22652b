"""Select the pipeline that suits a config's data."""

from pathlib import Path

from torchml import pipelines
from torchml.datasets.images.table import is_image_table
from torchml.datasets.tables.columns import ReportFunction
from torchml.datasets.tables.formats import is_partitioned_parquet
from torchml.pipelines.config import RunConfig
from torchml.pipelines.run import RunResult


def run_pipeline(config: RunConfig, report: ReportFunction = print) -> RunResult:
    """Fit, score and save a model, as `torchml run` does.

    Args:
        config: Its `data.path` and `data.pairs` select the image, table or pair pipeline. Without
            a path, a small CNN is trained on a built-in dataset.
        report: Receives each line of progress and results.

    Returns:
        The run directory, the model and the scores.

    Examples:
        >>> import tempfile
        >>> from sklearn.datasets import load_iris
        >>> from torchml.pipelines import DataConfig, RunConfig
        >>> with tempfile.TemporaryDirectory() as root:
        ...     load_iris(as_frame=True).frame[::3].to_csv(f"{root}/iris.csv", index=False)
        ...     config = RunConfig(data=DataConfig(path=f"{root}/iris.csv"), out=f"{root}/run")
        ...     result = run_pipeline(config, report=lambda line: None)
        >>> result.scores["expected"] > 0.8
        True
    """
    if config.data.path is None:
        return pipelines.run_small_cnn_pipeline(config, report)
    if config.data.pairs:
        return pipelines.run_pair_pipeline(config, report)
    path, ignore = Path(config.data.path), config.data.ignore
    if not is_partitioned_parquet(path) if path.is_dir() else is_image_table(path, ignore):
        return pipelines.run_image_pipeline(config, report)
    return pipelines.run_table_pipeline(config, report)
