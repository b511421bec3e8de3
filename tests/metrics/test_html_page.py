import base64
import io
import pickle
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sklt.metrics import long_tail_report

MARKUP = '<script src="x">&amp;</script>'


class Page(HTMLParser):
    def __init__(self, report, directory):
        super().__init__()
        report.to_html(directory / "report.html")
        self.source, self.tags, self.urls = (directory / "report.html").read_text("utf-8"), [], []
        self.text = ""
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.urls += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += " " + data

    def read_gray_levels(self):
        contents = (
            base64.b64decode(url.removeprefix("data:image/jpeg;base64,")) for url in self.urls
        )
        return [round(np.mean(Image.open(io.BytesIO(content)))) for content in contents]


def make_images(count):
    """Return images whose gray level is 10 times their row."""
    return np.arange(0, 10 * count, 10, dtype=np.uint8).repeat(8 * 8 * 3).reshape(count, 8, 8, 3)


@pytest.mark.parametrize("container", [list, pd.Series, lambda paths: [{"path": p} for p in paths]])
def test_page_escapes_names_and_omits_directories(tmp_path, container):
    paths = [str(tmp_path / f"<i>{row}.png") for row in range(4)]
    for path, image in zip(paths, make_images(4)):
        Image.fromarray(image).save(path)
    y, predicted = [MARKUP, MARKUP, "ok", "ok"], [MARKUP, "ok", "ok", MARKUP]
    report = long_tail_report(
        y, predicted, y, y_proba=[0.1, 0.7, 0.8, 0.1], images=container(paths)
    )
    page = Page(report, tmp_path)
    assert page.read_gray_levels() == [30, 10]
    assert MARKUP in page.text and "<i>3.png" in page.text and "Confidence: 90%" in page.text
    assert not {"script", "link", "iframe"} & set(page.tags) and "url(" not in page.source
    assert tmp_path.name not in page.source and tmp_path.name.encode() not in pickle.dumps(report)


def test_page_weights_groups_and_shows_one_mistake_of_each(tmp_path):
    y, predicted, groups = list("aaaabc"), list("bbbabd"), [0, 0, 0, 1, 2, 3]
    report = long_tail_report(y, predicted, y, groups=groups, images=make_images(6))
    assert report.confusion.toarray().tolist() == [[1, 1, 0], [0, 1, 0], [0, 0, 0]]
    page = Page(report, tmp_path)
    assert page.read_gray_levels() == [0, 50]
    assert "50% of 2" in page.text and "any other class" in page.text


def test_page_without_mistakes_or_tests_of_a_class(tmp_path):
    report = long_tail_report([0, 1], [0, 1], {0: 9, 1: 5, 2: 1}, images=make_images(2))
    page = Page(report, tmp_path)
    assert "not tested" in page.text and not page.urls and not re.search(r"\bnan", page.source)


def test_page_of_many_classes_lists_all_but_limits_the_matrix(tmp_path):
    y = np.arange(500).repeat(2)
    page = Page(long_tail_report(y, np.where(y == 321, 123, y), y), tmp_path)
    assert re.search(r"321\s+123\s+100% of 2", page.text) and " 499 " in page.text
    assert page.tags.count("td") < 10 * 500 and "details" in page.tags


def test_multilabel_page_skips_unknown_labels(tmp_path):
    y = pd.DataFrame([[1, 0], [1, np.nan], [0, 1], [0, 0]], columns=["sea", MARKUP])
    proba = np.array([[0.9, 0.1], [0.8, 0.99], [0.1, 0.3], [0.9, 0.6]])
    report = long_tail_report(y, proba > 0.5, y, y_proba=proba, images=make_images(4))
    assert report.confusion.tolist() == [[2, 0, 1, 1], [0, 1, 1, 1]]
    page = Page(report, tmp_path)
    assert page.read_gray_levels() == [30, 20] and "script" not in page.tags
    assert re.search(r"Wrongly added:\s+sea.*Missed:\s+<script", page.text)


@pytest.mark.parametrize("images", [make_images(3), np.zeros((2, 5))], ids=["length", "features"])
def test_report_rejects_images_that_do_not_match(images):
    with pytest.raises(ValueError, match="images must hold one image for each of the 2 rows"):
        long_tail_report([0, 1], [0, 0], [0, 1], images=images)


def test_metrics_do_not_import_torch():
    code = "import sys, sklt.metrics; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
