"""The examples, the notebooks and every Python block in the manual run."""

import re
import runpy
import sys

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import sklt.datasets
from sklt.backbones import BACKBONES
from sklt.datasets import load_digits_lt

from .helpers.drawings import make_patterns, write_class_directories
from .helpers.estimators import ROOT, run_python
from .helpers.small_defaults import shrink_defaults

DOCS = ROOT / "docs"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]
NOTEBOOK_SETUP = """
import pytest
from tests.helpers.small_defaults import shrink_defaults
shrink_defaults(pytest.MonkeyPatch())
"""
# Assertions on the results that a page describes.
ASSERTIONS = {
    "decisions.md": "set(alarm.predict(to_label[:4])) == {'blowhole'}",
    "pitfalls.md": "leaked_scores.mean() > scores.mean()",
    "saving.md": "([classes[k] for k in probabilities.argmax(1)] == clf.predict(X[:4])).all()",
}


# scikit-learn turns a failed fit or score into a warning and a NaN.
@pytest.mark.filterwarnings("error::sklearn.exceptions.FitFailedWarning")
@pytest.mark.filterwarnings("error:Scoring failed", "error:One or more of the test scores")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_blocks_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order, beside a small `photos` directory and a `new.jpg`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    shrink_defaults(monkeypatch, max_epochs=30 if page.name == "decisions.md" else 2)
    X, y = make_patterns((12, 9, 6))
    paths = write_class_directories(
        tmp_path / "photos", X, [["cat", "fox", "lynx"][code] for code in y], ".jpg"
    )
    (tmp_path / "new.jpg").symlink_to(paths[0])
    (tmp_path / "labels.csv").write_text(
        "file,species\n" + "".join(f"{p.split('photos')[1][1:]},{c}\n" for p, c in zip(paths, y))
    )
    if page.name == "decisions.md":
        write_defect_directories(tmp_path, monkeypatch)
    namespace = {"__name__": "__main__"}
    text = page.read_text("utf-8")
    assert len(BLOCK.findall(text)) == text.count("```py"), "a block would not be run"
    for block in BLOCK.findall(text):
        exec(block, namespace)
        for name, value in namespace.items():
            assert all(np.isfinite(numbers).all() for numbers in iter_numeric_results(value)), name
    plt.close("all")
    assert eval(ASSERTIONS.get(page.name, "True"), namespace)


def write_defect_directories(directory, monkeypatch):
    """Write the page's directories. Its fits use a linear model, not a pretrained one."""
    X, y = make_patterns((30, 20, 6))
    write_class_directories(directory / "defects", X, np.array(["free", "crack", "blowhole"])[y])
    write_class_directories(directory, X[-25:], ["unlabelled"] * 25)
    monkeypatch.setitem(BACKBONES, "pretrained", BACKBONES["linear"])


def iter_numeric_results(value):
    """Yield the scores, probabilities or training losses that a variable holds."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        yield value
    elif isinstance(value, dict):
        yield from (scores for key, scores in value.items() if str(key).startswith("test_"))
    elif isinstance(value, sklt.LongTailImageClassifier) and hasattr(value, "history_"):
        yield value.history_[:, "train_loss"]


@pytest.mark.parametrize("path", sorted(DOCS.glob("examples/*.ipynb")), ids=lambda path: path.name)
def test_notebook_runs_without_stderr(path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(NOTEBOOK_SETUP))
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.get("name") == "stderr"]


def test_quickstart_prints_comparison_table(capsys, monkeypatch):
    shrink_defaults(monkeypatch)
    runpy.run_path(str(DOCS / "examples" / "quickstart.py"))
    row_pattern = r"^(None|balanced) +(?:cross_entropy|focal|balanced_softmax) +\d\d\.\d%"
    assert len(re.findall(row_pattern, capsys.readouterr().out, re.MULTILINE)) == 6


@pytest.mark.parametrize("name", ["tutorial_recipe", "ldam_drw_recipe"])
def test_recipe_example_runs_on_digits(name, monkeypatch, capsys):
    monkeypatch.setattr(sklt.datasets, "fetch_cifar10_lt", load_digits_lt)
    monkeypatch.setattr(sys, "argv", [name, "1"])
    assert len(runpy.run_path(str(DOCS / "examples" / f"{name}.py"))["clf"].history_) == 1
    assert "balanced accuracy" in capsys.readouterr().out


def test_sphinx_builds_without_warnings(tmp_path):
    run_python("-m", "sphinx", "-W", "-q", DOCS, tmp_path)
    assert "estimate_prior" in (tmp_path / "api.html").read_text("utf-8")
