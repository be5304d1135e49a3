"""What people type in flags and files is read as they meant it, or refused."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from troupe.cli.flags import parse_flags
from troupe.configs.catalog import config_type
from troupe.configs.layers import Layer, all_settings, file_layers, settle
from troupe.configs.yaml_text import dump_yaml
from troupe.experiments.storage.run_folder import RunFolder


def from_flags(text):
    positional, values = parse_flags(shlex.split(text), all_settings(config_type("td3")), "train")
    assert not positional
    return settle("td3", [Layer(values, are_flags=True)])


def from_file(text):
    Path("c.yaml").write_text(text)
    return settle("td3", file_layers("c.yaml"))


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("a=1,b=2", {"a": 1, "b": 2}),
        ("a=1, b=x, c=2", {"a": 1, "b": "x", "c": 2}),
        ("'a=1 b=2'", {"a": 1, "b": 2}),
        ("'a = 1; b = x'", {"a": 1, "b": "x"}),
        ("'g=(1,2)'", {"g": [1, 2]}),
        ("'g=(1,)'", {"g": [1]}),
        ("""'g=((1, 2), ("a)", 4)),h=[5,6],i={j: 7}'""", {"g": [[1, 2], ["a)", 4]], "h": [5, 6], "i": {"j": 7}}),
        ("g=inf", {"g": float("inf")}),
        ("g=9.810", {"g": 9.81}),
        ("""'a="1,b=2"' 'g="(1,2)"'""", {"a": "1,b=2", "g": "(1,2)"}),
        ("'folder=runs/p[lr=3,seed=1]/Copy (2)'", {"folder": "runs/p[lr=3,seed=1]/Copy (2)"}),
        ("query=a=1 sep=, names=x,y", {"query": "a=1", "sep": ",", "names": "x,y"}),
    ],
)
def test_pairs_read_as_they_were_meant(text, meant):
    assert from_flags(f"--env-args {text}")[0].env_args == meant


def test_typed_pairs_and_files_read_the_same_way():
    assert from_flags("--loss critic=m:f,policy=m:g")[1].loss == {"critic": "m:f", "policy": "m:g"}
    assert from_file("env_args:\n  g: (1, 2)\n  h: '(1, 2)'")[0].env_args == {"g": [1, 2], "h": "(1, 2)"}
    assert from_file("env_args: a=1, b=2")[0].env_args == {"a": 1, "b": 2}
    assert [from_flags(f"--steps {text}")[0].steps for text in ("1000.0", "1.000e3", "1_000")] == [1000] * 3


@pytest.mark.parametrize(
    ("read", "text", "words"),
    [
        (from_flags, "--steps 1.000", ["--steps", "write 1_000"]),
        (from_flags, "--steps 1.000.000", ["--steps", "write 1_000_000"]),
        (from_file, "replay_size: 100.000", ["replay_size", "write 100_000"]),
        (from_flags, "--hidden-sizes 1,024", ["--hidden-sizes", "A comma parts a list"]),
        (from_file, "hidden_sizes: [2,048]", ["hidden_sizes", "A comma parts a list"]),
        (from_flags, "--env-args g=9,8", ["9,8 could be a number or a list"]),
        (from_file, "env_args:\n  g: 9,8", ["c.yaml", "env_args", "9,8 could be"]),
        (from_file, "env_args: {g: 9,8}", ["'8' reads as a key"]),
        (from_file, "env_args: {g: (1, 2)}", ["'2)' reads as a key"]),
        (from_flags, "--env-args {a:1}", ["'a:1' reads as a key"]),
        (from_flags, "--env-args 'g=[(1,2),(3,4)]'", ["square brackets"]),
        (from_flags, "--env-args folder=runs/lr=3,seed=1", ["one value or several"]),
        (from_flags, "--no-overlap=false", ["takes no value"]),
    ],
)
def test_what_could_mean_two_things_is_refused(read, text, words, refused):
    with refused(*words):
        read(text)


def test_an_empty_file_is_not_passed_over_in_silence(capsys):
    from_file("")
    assert "c.yaml holds no settings" in capsys.readouterr().err


def test_a_stored_run_keeps_the_text_that_it_was_trained_with():
    Path("config.yaml").write_text("agent: td3\nenv_args:\n  g: (1,2)\n  a: 1,b=2\n  h: 9,8\n")
    assert settle("td3", [RunFolder(".").read_config()])[0].env_args == {"g": "(1,2)", "a": "1,b=2", "h": "9,8"}


@given(st.text("[]{}()*?\\'\"#:,=/ \xa0\t\né1a", min_size=1) | st.sampled_from(["inf", "(1,2)", "9,8", "a\xa0b"]))
def test_any_path_comes_back_from_a_written_config(path):
    run, _ = from_file(dump_yaml({"dataset": path, "env_args": {"folder": path}}))
    assert (run.dataset, run.env_args) == (path, {"folder": path})
