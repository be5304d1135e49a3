"""Read the code blocks of the README and the manual, and cut their commands down to a size that runs in seconds."""

import re
import shlex
from typing import NamedTuple

from kit import ROOT, rows_of

from troupe.configs.catalog import BUILT_IN, config_type

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MARKS = ("# needs a cluster", "# needs a GPU")

_NOT_CODE = ("text", "math", "yaml", "json")
_SLURM_PAGE = "distributed.md"  # tests/distributed/test_slurm.py runs its job script
_THE_TESTS = ["scripts/test"]
_NAMES_OF_TROUPE = ("troupe", "scripts/run")  # the second installs it first
_ROLES = ("replay", "learner", "actor")  # each would wait for the others
_QUOTED = r"'[^']*'|\"[^\"$`]*\""
_WIDE_PRESETS = ("brax/", "jaxmarl/", "pgx/tic_tac_toe")  # one of PPO's batches is thousands of steps
_COUNTS = ("--actors", "--learners", "--replay-shards", "--env-workers", "--jobs")  # of processes


class Python(NamedTuple):
    code: str
    file: str | None  # a block that starts with `# name.py` is saved under that name, and not run


class Command(NamedTuple):
    variables: dict[str, str]
    words: list[str]  # after `troupe`


def steps_of(page):
    """All that a reader would type, in order. Whatever this does not know how to run is an error."""
    text, steps = page.read_text(), []
    blocks = re.findall(r"^```(.*?)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    assert 2 * len(blocks) == len(re.findall(r"(?m)^\s*(```|~~~)", text)), f"{page.name} has a fence that is not read"
    for language, code in blocks:
        if language == "python":
            name = re.match(r"# (\w+\.py)\n", code)
            steps.append(Python(code, name and name[1]))
        elif language in ("sh", "console"):
            if "\n#SBATCH" not in code or page.name != _SLURM_PAGE:
                steps += filter(None, (_command(line, language) for line in code.replace("\\\n", " ").splitlines()))
        else:
            assert language in _NOT_CODE, f"{page.name} has a block in the language '{language}':\n{code}"
    return steps


def _command(line, language):
    if language == "console" and line:
        assert line.startswith("$ "), f"no prompt: {line}"
    words = shlex.split(line.removeprefix("$ "), comments=True)
    if words in ([], _THE_TESTS):
        return None
    bare = re.sub(_QUOTED, "", line.removeprefix("$ ")).partition(" #")[0]
    assert not re.search(r"[|&;<>$`*?(){}\[\]~#]", bare), f"a shell would not take this as it stands: {line}"
    variables = {}
    while re.match(r"[A-Z_]+=", words[0]) and words[1:]:
        name, _, variables[name] = words.pop(0).partition("=")
    assert words[0] in _NAMES_OF_TROUPE and words[1:] and words[1] not in _ROLES, f"cannot run: {line}"
    command = Command(variables, words[1:])
    is_marked = line.rstrip().endswith(MARKS)
    assert is_marked or _on_one_cpu(command) == command, f"end this line in {' or '.join(MARKS)}: {line}"
    return _on_one_cpu(command)


def _on_one_cpu(command):
    """With a private Ray in place of a cluster's, no GPU, and a folder here in place of a shared one."""
    words = list(command.words)
    if "--ray-address" in words:
        del words[(place := words.index("--ray-address")) : place + 2]
    words = [re.sub(r"GPU: [\d.]+", "GPU: 0", word).removeprefix("/") for word in words]
    assert not any(word.startswith("--ray-address") for word in words)
    variables = {name: value for name, value in command.variables.items() if value not in ("cuda", "gpu", "tpu")}
    return Command(variables, words)


def size_flags(words):
    """Flags to put after a command. Of a repeated flag, the last counts."""
    name, sizes = words[0], {}
    if name in ("train", "sweep", "resume"):
        sizes = {"--eval-max-steps": 20, "--log-every": 256} | _length(words)
        needs_evaluations = {"--target-return", "--prune", "--population"} & set(words)
        sizes["--eval-every"] = (1024 if name == "sweep" else 256) if needs_evaluations else 0
        sizes |= {flag: 1 for flag in _COUNTS if flag in words}
        sizes["--eval-episodes"] = min(int(_value(words, "--eval-episodes", 1)), 1)
        if "--ray-resources" in words:
            sizes["--ray-resources"] = re.sub(r"CPU: [\d.]+", "CPU: 0.1", _value(words, "--ray-resources"))
    if name == "sweep":
        sizes |= {"--seeds": 1 if "--search" in words else 2, "--jobs": 1}
        sizes |= {"--population": 2} if "--population" in words else {"--trials": 2} if "--search" in words else {}
    if name == "check":
        sizes["--seconds"] = 1
    if name in ("eval", "record"):
        sizes["--episodes"] = 2
    return [] if "--help" in words else [str(word) for pair in sizes.items() for word in pair]


def _length(words):
    """Long enough for a few updates."""
    if words[0] == "resume":
        return {"--steps": rows_of(words[1])[-1]["steps"] + 1024}
    if "--dataset" in words:
        return {"--steps": 100}
    if words[1] == "auto":  # with so few steps, it chooses an agent with replay
        return {"--steps": 256, "--min-replay-size": 128, "--replay-size": 2000}
    if words[1] in BUILT_IN and words[1] != "r2d2" and hasattr(config_type(words[1]), "min_replay_size"):
        if words[1] == "alphazero" or "--core" in words:  # their items are sequences
            return {"--steps": 1024, "--min-replay-size": 16, "--replay-size": 2000, "--batch-size": 16}
        return {"--steps": 256, "--min-replay-size": 128, "--replay-size": 2000}
    return {"--steps": 16_384 if _value(words, "--env", "").startswith(_WIDE_PRESETS) else 2048}


def _value(words, flag, default=None):
    return words[words.index(flag) + 1] if flag in words else default
