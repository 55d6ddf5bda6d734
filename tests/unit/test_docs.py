"""Every relative link in the manual leads to a file and a heading that exist, and the README lists every page."""

import re

import pytest
from support.manual import MANUAL, PAGES, ROOT


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives the headings. It numbers those that repeat."""
    found = set()
    for heading in re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE):
        anchor = plain = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{plain}-{repeats}"
        found.add(anchor)
    return found


def relative_links(page):
    links = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page)))
    return [link for link in links if not re.match(r"[a-z]+:", link)]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


def broken_links(page):
    return [link for link in relative_links(page) if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_resolves(page):
    assert broken_links(ROOT / page) == []


def test_the_readme_lists_every_page():
    linked = {ROOT / link for link in relative_links(ROOT / "README.md")}
    assert [page for page in MANUAL if ROOT / page not in linked] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# `job.steps`, again\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#jobsteps-again", "other.md#twice-1", "#top", "https://example.com/absent.md"]
    bad = ["absent.md", "other.md#comment", "other.md#twice-2", "#bottom"]
    links = " ".join(f"[`text`]({link})" for link in good + bad)
    (tmp_path / "page.md").write_text(f"# Top\n`calls[0](code)` {links}\n")
    assert broken_links(tmp_path / "page.md") == bad
