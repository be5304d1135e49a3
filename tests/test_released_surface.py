"""A program written against a release keeps working. tests/data/releases records what each one offered.

A parameter is written `.name` if it is keyword-only, and `name=` if it has a default.
"""

import inspect
import json
import pkgutil

import pytest
from kit import ROOT

from troupe.cli.commands import COMMANDS
from troupe.configs.catalog import config_type
from troupe.configs.layers import all_settings
from troupe.configs.settings import settings_of

RELEASES = {path.stem: json.loads(path.read_text()) for path in (ROOT / "tests/data/releases").iterdir()}
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def breaks(released, function):
    now, words = inspect.signature(function), released.split()
    positional = [word.rstrip("=") for word in words if word[0] not in ".*"]
    if [name for name, each in now.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD][
        : len(positional)
    ] != positional:
        return "its positional parameters have moved"
    if hasattr(function, "_fields") and len(function._fields) != len(positional):
        return "it no longer unpacks as it did"
    kinds = {each.kind for each in now.parameters.values()}
    for stars, kind in (("*", inspect.Parameter.VAR_POSITIONAL), ("**", inspect.Parameter.VAR_KEYWORD)):
        if any(word.startswith(stars) and word[len(stars)] != "*" for word in words) and kind not in kinds:
            return f"it has lost its {stars}"
    named = [word for word in words if word[0] != "*"]
    for given in (named, [word for word in named if not word.endswith("=")]):
        try:
            now.bind(**{word.strip(".="): None for word in given})
        except TypeError as error:
            return str(error)
    return None


@each_release
def test_every_name_is_still_public_and_takes_the_same_calls(release):
    for reference, parameters in release["names"].items():
        module, _, name = reference.partition(":")
        assert name.split(".")[0] in pkgutil.resolve_name(module).__all__, reference
        found = pkgutil.resolve_name(reference)
        assert parameters is None or not (problem := breaks(parameters, found)), (reference, problem)


def test_the_check_sees_each_kind_of_break():
    assert not breaks("a b= .c=", lambda a, b=0, new=0, *, c=0: None)
    for changed in (lambda b, a=0, *, c=0: 0, lambda a, b=0: 0, lambda a, b, c=0: 0, lambda a, b=0, *, c=0, new: 0):
        assert breaks("a b= .c=", changed)


@each_release
def test_every_command_flag_and_config_key_is_still_there(release):
    for command, flags in release["flags"].items():
        assert set(flags.split()) <= settings_of(COMMANDS[command]).keys(), command
    for agent, fields in release["fields"].items():
        assert set(fields.split()) <= all_settings(config_type(agent)).keys(), agent
