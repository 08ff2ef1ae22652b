"""Parse the command line, call the command, and report its errors."""

import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NoReturn

from jsonargparse import ArgumentParser
from jsonargparse.typing import PositiveInt

from torchml import pipelines
from torchml.pipelines.config import CONFIG_FILE, RunConfig, flatten_settings, is_run_directory

# The commands on a finished run. Each is a method of `FinishedRun`.
_COMMAND_SUMMARIES = {
    "search": "Print and plot the nearest neighbors in a run's gallery.",
    "predict": 'Write the class of each new item, or "unknown".',
    "embed": "Write the embeddings of new data under a run's model.",
    "export": "Write a run's model as ONNX or for torch.export, and describe its input.",
}
# Library messages put an argument's name in backticks. Each of these has a flag --data.NAME.
_DATA_ARGUMENT_PATTERN = r"`(decimal|keep|label|ignore|group|gallery|class_level|holdout)`"


class _OneLineErrorParser(ArgumentParser):
    """Reports an error in one line, and suggests the closest key to an unknown one."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        if unknown := re.search(r"(?:accept option '|unrecognized arguments: --)([\w.]+)", message):
            keys = list(flatten_settings(asdict(RunConfig())))
            same_name = [key for key in keys if key.endswith(f".{unknown[1]}")]
            for key in same_name[:1] or get_close_matches(unknown[1], keys, n=1):
                message += f". Did you mean {key}?"
        _exit_with_error(message)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `torchml run [SOURCE] [--section.key VALUE ...]`, or a command on a finished run.

    Args:
        arguments: The command line after `torchml`. The default is `sys.argv[1:]`.

    Raises:
        SystemExit: With a message, if the input is invalid or an image could not be read.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if len(arguments) > 1 and arguments[0] == "run" and not arguments[1].startswith("-"):
            arguments[1:2] = _expand_source(Path(arguments[1]))
        parser = _create_parser()
        parsed = parser.instantiate(parser.parse_args(arguments))
        _run_command(parsed.subcommand, parsed[parsed.subcommand])
    except (ValueError, OSError, MemoryError) as error:
        _exit_with_error(str(error) or "out of memory")
    except KeyboardInterrupt:
        # The conventional exit status for SIGINT: 128 + 2.
        sys.exit(130)


def _run_command(name: str, arguments: Any) -> None:
    """Each command is imported here, since it loads torch, which --help must not wait for."""
    if name != "run":
        getattr(run := import_module("torchml.cli.finished_run").FinishedRun(arguments), name)()
        if errors := run.image_errors:
            sys.exit("\n  ".join([f"error: skipped {len(errors):,} unreadable images:", *errors]))
        return
    config = RunConfig(**{field.name: arguments[field.name] for field in fields(RunConfig)})
    if config.job == "train":
        pipelines.run_pipeline(config, lambda line: print(_insert_flags(line), flush=True))
    else:
        import_module("torchml.cli.experiments").run_experiment(config)


def _create_parser() -> ArgumentParser:
    summary = (RunConfig.__doc__ or "").partition("\n")[0]
    description = f"{summary} SOURCE is the data, a YAML config, or a stopped run to resume."
    usage = "torchml run [SOURCE] [--section.key VALUE ...]"
    run_parser = _OneLineErrorParser(description=description, usage=usage)
    run_parser.add_argument("--config", action="config", help="A YAML file of the keys below.")
    run_parser.add_class_arguments(RunConfig)
    parser = _OneLineErrorParser(prog="torchml", description="Metric learning on SPD manifolds.")
    commands = parser.add_subcommands()
    commands.add_subcommand("run", run_parser, help=summary)
    for name, command_summary in _COMMAND_SUMMARIES.items():
        commands.add_subcommand(name, _create_command_parser(name), help=command_summary)
    return parser


def _create_command_parser(name: str) -> ArgumentParser:
    parser = _OneLineErrorParser(description=_COMMAND_SUMMARIES[name])
    add = parser.add_argument
    add("run", help="A run directory.")
    if name == "export":
        add("--out", help="A new .onnx or .pt2. The default is model.onnx in the run directory.")
        add("--format", type=Literal["onnx", "pt2"] | None, help="By default, --out's suffix.")
        return parser
    add("data", help="An image, an image directory, a table of image paths, a table or an .npz.")
    add("--device", help="Where a network runs, such as cpu. The default is the accelerator.")
    suffixes = ".csv or .npz" if name == "embed" else ".csv"
    add("--out", help=f"A new {suffixes}. The default is a .csv named after the data.")
    decimal_marks = Literal["auto", ".", ","]
    add(
        "--data.decimal",
        dest="decimal",
        type=decimal_marks,
        default="auto",
        help="The decimal mark.",
    )
    if name == "embed":
        return parser
    add("--data.gallery", dest="gallery", help="Labeled items to search, instead of the run's.")
    add("--data.label", dest="label", help="Their label column, if it is not found by its name.")
    levels: Any = Literal["auto", "last"] | PositiveInt | None
    add("--data.class_level", dest="class_level", type=levels, help="As for torchml run.")
    if name == "search":
        add("--k", "-k", type=PositiveInt, default=5, help="The number of neighbors per query.")
        add("--rerank", action="store_true", help="Re-rank them by the gallery's neighborhoods.")
    else:
        text = "The fraction of unknown-class items to accept. 1 labels every item. By default, "
        text += "false accepts are 0.05 if the gallery supports that, and otherwise false rejects."
        add("--false_accept", type=float | None, help=text)
    return parser


def _expand_source(source: Path) -> list[str]:
    """Return the flags that the positional SOURCE of `torchml run` stands for."""
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    if is_run_directory(source):
        return [f"--config={source / CONFIG_FILE}", f"--out={source.absolute()}"]
    if source.suffix.lower() in (".yaml", ".yml"):
        return [f"--config={source}"]
    return [f"--data.path={source.absolute()}"]


def _insert_flags(message: str) -> str:
    return re.sub(_DATA_ARGUMENT_PATTERN, r"--data.\1", message)


def _exit_with_error(message: str) -> NoReturn:
    sys.exit(f"error: {' '.join(line.strip() for line in _insert_flags(message).splitlines())}")
