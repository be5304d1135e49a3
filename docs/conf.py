"""Tells Sphinx how to build the site from the manual's Markdown. `scripts/docs` runs it."""

import re
from pathlib import Path
from typing import Any

project = html_title = "Troupe"
extensions = ["myst_parser"]
html_theme = "furo"
html_show_copyright = html_show_sphinx = html_copy_source = False
myst_heading_anchors = 4
myst_fence_as_directive = ["math"]
smartquotes = False  # It would turn the two hyphens of a flag into a dash.

_LINK = re.compile(r"\[([^\]]+)\]\(([\w/-]+)\.md\)")


def add_contents(app: Any, name: str, source: list[str]) -> None:
    """Takes the site's contents from the links on two pages, which therefore stay plain Markdown."""
    if name == "index":
        sections = [part.partition("\n")[::2] for part in source[0].split("\n## ")[1:]]
    elif Path(name).name == "README":
        sections = [("", source[0])]
    else:
        return
    for caption, text in sections:
        pages = {page: title for title, page in reversed(_LINK.findall(text))}
        entries = "".join(
            f"{pages[page]} <{page}>\n" for page in dict.fromkeys(page for _, page in _LINK.findall(text))
        )
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n".replace(":caption: \n", "")


def setup(app: Any) -> None:
    app.connect("source-read", add_contents)
