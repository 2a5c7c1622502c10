"""The README and the manual: their examples run as printed, and their links lead somewhere."""

import doctest
import re
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def as_doctest(block):
    """A fenced block, on the same lines. Its output may hold blank lines, and ends at the fence."""
    lines = (line or "<BLANKLINE>" for line in block[2].splitlines())
    return "\n".join(["", *lines, ""])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@every_page
def test_examples_run_as_printed(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = FENCED.sub(as_doctest, read(page))
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    with pd.option_context("display.width", 100, "display.max_columns", 20):
        failed, _ = runner.run(test, out=report.append)
    assert not failed, "".join(report)


@every_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", FENCED.sub("", read(page))):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target
