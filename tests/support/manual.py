"""The manual's pages, and the code in them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = sorted(str(page.relative_to(ROOT)) for page in (ROOT / "docs").rglob("*.md"))
PAGES = ["README.md", "CONTRIBUTING.md", *MANUAL]
_FILE_NAME = re.compile(r"# (\w+\.py)\n")


def blocks(page, *languages):
    found = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", (ROOT / page).read_text("utf-8"))
    return [textwrap.dedent(code) for language, code in found if language in languages]


def scripts(page):
    """The complete scripts, which begin with a comment that names their file, as (name, source)."""
    return [(match[1], code) for code in blocks(page, "python") if (match := _FILE_NAME.match(code))]


def fragments(page):
    """The Python that is not a complete script."""
    return [code for code in blocks(page, "python") if not _FILE_NAME.match(code)]


def copy_scripts(launch, page):
    for name, source in scripts(page):
        (launch.folder / name).write_text(source)
    return [launch.folder / name for name, _ in scripts(page)]
