"""A name that a release's API reference listed is still there, or the changelog gives the step to take."""

import re

from kit import ROOT

RELEASED = ROOT / "tests" / "data" / "released-names.txt"  # add today's new names to it at each release


def names_in(reference):
    """Each heading's name, and its listed members as `Class.member`."""
    names, owner = set(), None
    for heading, member in re.findall(r"(?m)^(?:### (\w+)|- `(\w+))", reference):
        owner = heading or owner
        names.add(heading or f"{owner}.{member}")
    return names


def test_a_name_that_has_gone_has_its_step_in_the_changelog():
    gone = set(RELEASED.read_text().split()) - names_in((ROOT / "docs/reference/api.md").read_text())
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [name for name in sorted(gone) if f"`{name}`" not in changelog] == []
