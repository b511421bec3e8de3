"""The `gpu` benchmark runs at a small size, and reports what it cannot measure."""

import numpy as np
import pytest

from .benchmarks import gpu
from .benchmarks.__main__ import main
from .helpers.drawings import make_patterns, write_class_directories

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_each_part_prints_a_row_even_after_a_failure(tmp_path, capsys):
    for seed, split in enumerate(["train", "test"]):
        X, y = make_patterns((8, 8), seed=seed)
        write_class_directories(tmp_path / "steel_defects" / split, X, y)
        np.savez(tmp_path / f"cifar10_{'test' if seed else 'lt_train'}.npz", X=X, y=y)
    directory = tmp_path / "steel_defects"
    files = [path.relative_to(directory).as_posix() for path in directory.glob("*/*/*")]
    (directory / "groups.csv").write_text("\n".join(f"{file},{file}" for file in files))
    (tmp_path / "cifar100_lt_train.npz").write_text("corrupt")
    parts = ["large_cifar100", "frozen", "full_tuning", "steel_defects", "fastnet", "large_cifar10"]

    assert main(["gpu", str(tmp_path), "--small", "--parts", *parts]) == 1
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    header, _, failure, *measured = lines
    assert failure.startswith("| large_cifar100 | failed")
    assert [line.count("|") for line in [header, *measured]] == [len(gpu.COLUMNS) + 1] * 7


def test_missing_data_is_reported(tmp_path, capsys):
    assert main(["gpu", str(tmp_path), "--small", "--parts", "fastnet"]) == 0
    assert "| fastnet | not measured: cifar10 is not in" in capsys.readouterr().out
