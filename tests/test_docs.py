"""The code of the README, the manual and the docstrings runs.

`python tests/test_docs.py` runs the tutorial in docs/images, which draws its pictures anew.
"""

import os
import re
import textwrap

import pytest
import torch
from support import ROOT

import fitkit


def blocks(text):
    return [textwrap.dedent(code) for code in re.findall(r"```python\n(.*?) *```", text, re.DOTALL)]


def run(codes):
    names = {}
    for code in codes:
        exec(code, names)
    return names


PAGES = {page.name: blocks(page.read_text("utf-8")) for page in sorted((ROOT / "docs").glob("*.md"))}
TUTORIAL, SETUP = PAGES.pop("index.md"), PAGES["training.md"][0]
DOCUMENTED = [name for name in fitkit.__all__ if blocks(getattr(fitkit, name).__doc__)]


def test_the_readme_trains_a_classifier(tmp_path):
    names = run(blocks((ROOT / "README.md").read_text("utf-8")))
    assert max(names["history"]["val_accuracy"]) > 0.9 and (tmp_path / "curves.png").exists()


def test_the_tutorial_draws_its_pictures_and_shows_what_it_says(tmp_path):
    names, text = run(TUTORIAL), (ROOT / "docs" / "index.md").read_text("utf-8")
    assert {path.name for path in tmp_path.iterdir()} == set(re.findall(r"\(images/(.*?)\)", text))
    plain, stopped, report = names["plain"], names["stopped"], names["report"]
    assert plain.diagnose().verdict == "overfitting" and len(stopped.epoch) == stopped.best_epoch + 10
    for cured in (names["dropout"], names["decay"]):
        assert cured["loss"][-1] > plain["loss"][-1] and cured["val_loss"][-1] < plain["val_loss"][-1]
    norms = names["switched"]["weight_norm"]
    assert norms[0] < norms[73] > 2 * norms[-1]
    assert {row["verdict"] for row in report.rows[1:]} == {"better"} and "stopping alone: none" in str(report)
    assert report.best.evaluate(names["test"])["mae"] == pytest.approx(44, abs=2)


@pytest.mark.parametrize("page", [page for page, codes in PAGES.items() if codes])
def test_each_page_runs(page):
    run([SETUP, *PAGES[page]])


@pytest.mark.parametrize("name", DOCUMENTED)
def test_each_docstring_runs(name):
    run([SETUP, *blocks(getattr(fitkit, name).__doc__)])


def test_the_augmentation_recipes_do_what_they_say():
    names = run([SETUP, *(code for code in PAGES["regularization.md"] if "def mixup" in code)])
    batch = fitkit.Batch(torch.eye(3).repeat(200, 1), torch.arange(3).repeat(200), torch.ones(600))
    assert (names["noise"](batch).x - batch.x).std() == pytest.approx(0.1, rel=0.1)
    pictures = torch.randn(600, 1, 2, 2)
    flipped = names["flip"](batch._replace(x=pictures)).x
    same, mirrored = ((flipped == each).flatten(1).all(1) for each in (pictures, pictures.flip(-1)))
    assert (same ^ mirrored).all() and 250 < mirrored.sum() < 350
    mixed = names["mixup"](batch)
    assert torch.equal(mixed.x, mixed.y) and not torch.equal(mixed.x, batch.x)
    torch.testing.assert_close(mixed.y.sum(1), mixed.weight)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"::: fitkit\S*\.(\w+)", (ROOT / "docs" / "api.md").read_text("utf-8"))
    assert set(fitkit.__all__) <= set(listed)


if __name__ == "__main__":
    os.chdir(ROOT / "docs" / "images")
    run(TUTORIAL)
