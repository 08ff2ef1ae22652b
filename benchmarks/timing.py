"""Time several functions, and print the results as Markdown."""

import platform
from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter, sleep

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def measure_milliseconds(
    *functions: Callable[[], object], rounds: int = 3, seconds: float = 0.1
) -> list[float]:
    """Return each function's median time in ms. Rounds are interleaved to spread machine noise."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds):
        for function, samples in zip(functions, times, strict=True):
            _time_call(function)
            deadline = perf_counter() + seconds
            while perf_counter() < deadline:
                samples.append(_time_call(function))
    return [1e3 * median(samples) for samples in times]


def measure_call(function, *arguments):
    """Return the median seconds of `function(*arguments)` over 1 s of runs, and its result."""
    sleep(0.3)  # Lets the previous function's worker threads stop spin-waiting.
    times = []
    # The first run may compile, so it is used only if it takes over 10 seconds.
    while sum(times[1:]) < 1 and sum(times) < 10:
        start = perf_counter()
        result = function(*arguments)
        times.append(perf_counter() - start)
    return median(times[1:] or times), result


def print_header(title: str, columns: Sequence[str]) -> None:
    """Print `title` with the hardware, and the header of a Markdown table with these `columns`."""
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else platform.machine()
    print(f"\n{title} (torch {torch.__version__}, {hardware}, {torch.get_num_threads()} threads)\n")
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[object]) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _time_call(function: Callable[[], object]) -> float:
    start = perf_counter()
    function()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return perf_counter() - start
