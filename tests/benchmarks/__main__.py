import argparse
import importlib
import os
import platform
import sys
import time
import traceback
from pathlib import Path

import torch

from .common import Bench, NotMeasured, print_row

NAMES = [
    "real",
    "cifar",
    "throughput",
    "pipeline",
    "strategies",
    "emsgd",
    "photos",
    "heads",
    "custom_models",
    "search",
    "duplicates",
    "inputs",
    "decisions",
    "active_learning",
    "explanations",
    "intervals",
    "reports",
    "tags",
    "scale",
    "interfaces",
    "export",
    "gpu",
]


def get_part_name(function):
    return function.__name__.removeprefix("measure_")


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Run one of sklt's benchmarks.")
    parser.add_argument("name", choices=NAMES)
    parser.add_argument(
        "data",
        type=Path,
        nargs="?",
        default=os.environ.get("SKLT_DATA", "../shared/data"),
        help="the data directory; docs/benchmarks.md says what it holds",
    )
    parser.add_argument("--parts", nargs="+", help="run only these parts")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, default=Path("build"), help="for plots and checkpoints")
    parser.add_argument("--small", action="store_true", help="run `gpu` at a small size")
    args = parser.parse_args(arguments)

    module = importlib.import_module(f".{args.name}", __package__)
    parts = {get_part_name(part): part for part in module.PARTS + getattr(module, "ON_REQUEST", [])}
    if set(args.parts or []) - parts.keys():
        parser.error(f"the parts of {args.name} are {', '.join(parts)}")
    bench = Bench(args.data, args.seeds, args.out, args.small)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, {gpu}, torch {torch.__version__}"
    )
    if columns := getattr(module, "COLUMNS", ()):
        print()
        print_row(*columns)
        print_row(*["---"] * len(columns))
    start, failure_count = time.perf_counter(), 0
    for name in args.parts or map(get_part_name, module.PARTS):
        if not columns:
            print(f"\n## {args.name}: {name}", flush=True)
        try:
            parts[name](bench)
        except NotMeasured as reason:
            print_row(name, f"not measured: {reason}")
        except Exception as error:
            traceback.print_exc()
            print_row(name, f"failed: {type(error).__name__}")
            failure_count += 1
    print(f"\nTotal: {time.perf_counter() - start:.0f} s")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
