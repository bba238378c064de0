"""The manual's links, anchors and source paths all lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "e2e/cluster/README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_FOLDERS = [
    *("benchmarks", "charts", "common", "crds", "docs", "e2e", "engine", "examples", "operator"),
    *("tests", "tools"),
]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.fixture(scope="module")
def source_paths():
    found = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    return [f"/{path.relative_to(ROOT)}" for path in [*ROOT.iterdir(), *found]]


@each_page
def test_every_relative_link_and_anchor_exists(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


@each_page
def test_every_source_path_exists(page, source_paths):
    """A page may leave out the first folders of a path, as in `leader/scheduler.py`."""
    quoted = [text.rstrip("/") for text in re.findall(r"`([\w./-]+)`", prose(page))]
    paths = [
        text
        for text in quoted
        if text.endswith((".py", ".c", ".h", ".sh"))
        or ("/" in text and text.split("/")[0] in SOURCE_FOLDERS and not text.endswith("VERSION"))
    ]
    missing = [p for p in paths if not any(s.endswith("/" + p.lstrip("./")) for s in source_paths)]
    assert missing == []


def test_every_page_is_linked_from_the_readme():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", prose(ROOT / "README.md")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


def test_every_page_that_the_code_names_exists():
    files = [
        path
        for folder in SOURCE_FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.suffix in {".py", ".yaml", ".txt", ".js", ".sh"}
    ]
    mention = re.compile(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?")
    links = {link for path in files for link in mention.findall(path.read_text(encoding="utf-8"))}
    assert links
    assert [link for link in links if not leads_somewhere(link, ROOT / "README.md")] == []
