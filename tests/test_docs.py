"""The code of the README, the manual and the docstrings runs."""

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
SETUP = PAGES["index.md"][0]
DOCUMENTED = [name for name in fitkit.__all__ if blocks(getattr(fitkit, name).__doc__)]


def test_the_readme_trains_a_classifier(tmp_path):
    names = run(blocks((ROOT / "README.md").read_text("utf-8")))
    assert max(names["history"]["val_accuracy"]) > 0.9 and (tmp_path / "curves.png").exists()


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
