"""The manual's links, and its generated command reference."""

import re
from pathlib import Path

import pytest
from generate import make_command_reference

REPOSITORY = Path(__file__).parents[1]
PAGES = sorted(
    page for pattern in ("*.md", "docs/*.md", "scripts/*.md") for page in REPOSITORY.glob(pattern)
)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def list_local_links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page))


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def resolves_from(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY).as_posix())
def test_links_and_anchors_resolve(page):
    assert [link for link in list_local_links(page) if not resolves_from(page, link)] == []


def test_readme_links_to_every_page():
    linked_names = {link.partition("#")[0] for link in list_local_links(REPOSITORY / "README.md")}
    assert {f"docs/{page.name}" for page in REPOSITORY.glob("docs/*.md")} <= linked_names


def test_command_reference_is_current():
    assert (
        make_command_reference.PAGE_PATH.read_text() == make_command_reference.format_reference()
    ), "Run scripts/generate/make_command_reference.py."
