"""Runs `troupe`: finds the command, parses its flags, and turns errors into messages."""

import atexit
import gc
import importlib.metadata
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from ..configs.agent import OnlineConfig
from ..configs.auto import AUTO, CANDIDATES
from ..configs.catalog import BUILT_IN, canonical_name, config_type, name_or_auto
from ..configs.hyperparameters import can_change
from ..configs.layers import Layer, all_settings, config_type_of
from ..configs.run import RunConfig
from ..configs.settings import Setting, settings_of
from ..configs.yaml_text import read_mapping
from ..experiments.storage.run_folder import RunFolder
from ..experiments.training.settings import FIXED_AT_START
from ..runtime.errors import TroupeError, suggestion
from ..runtime.interrupts import Interrupts
from ..runtime.users_code import describe, is_users_error
from ..runtime.xla.process import claim_process, has_joined_processes, leave_accelerators_free
from .commands import COMMANDS
from .flags import HELP_FLAGS, add_ons_among, parse_flags
from .help import help_of, overview


def main(arguments: Sequence[str] | None = None) -> int:
    claim_process()
    atexit.register(gc.freeze)  # or Python spends half a second at its exit, looking for garbage among JAX's objects
    code = 1
    try:
        return (code := _exit_code(arguments))
    finally:
        if has_joined_processes():  # at exit JAX would wait for the other learners, which may have gone
            if sys.exception():
                traceback.print_exc()
            sys.stdout.flush()
            os._exit(code)


def _exit_code(arguments: Sequence[str] | None) -> int:
    try:
        with Interrupts():
            _run(list(sys.argv[1:] if arguments is None else arguments))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if isinstance(error, TroupeError) or is_users_error(error):
            print(f"error: {describe(error)}", file=sys.stderr)
        elif isinstance(error, OSError) and error.strerror:
            print(f"error: {error.filename or 'cannot go on'}: {error.strerror}.", file=sys.stderr)
            for note in getattr(error, "__notes__", ()):
                print(note, file=sys.stderr)
        else:
            raise
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"stopped{': ' if str(interrupt) else '.'}{interrupt}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        # Python would wait here for a thread that is still compiling or computing.
        os._exit(128 + getattr(interrupt, "number", signal.SIGINT))
    return 0


def _run(arguments: list[str]) -> None:
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    if not arguments or arguments[0] in HELP_FLAGS:
        print(overview())
        return
    name, *words = arguments
    if name == "--version":
        print(importlib.metadata.version("troupe-rl"))
        return
    if name not in COMMANDS:
        raise TroupeError(f"there is no command '{name}'.{suggestion(name, COMMANDS)}")
    kind = COMMANDS[name]
    own, wants_help = settings_of(cast(type, kind)), any(word in HELP_FLAGS for word in words)
    agent = _find_agent(name, words, wants_help) if kind.takes == "agent" else None
    fields = {} if kind.takes == "nothing" else settings_of(RunConfig)
    if agent and not (agent == AUTO and wants_help):
        for each in CANDIDATES if agent == AUTO else [agent]:  # auto takes the flags of any agent that it may choose
            fields = all_settings(config_type(each, add_ons_among(words))) | fields
    of_the_agent = _settings_of_stored_agent(words) if kind.takes == "run" else {}
    if wants_help:
        hidden = FIXED_AT_START if kind.takes == "run" else ("agent",)
        shown = [field for key, field in fields.items() if key not in hidden]
        print(help_of(name, kind, agent, [*own.values()], [*shown, *filter(can_change, of_the_agent.values())]))
        return

    positional, values = parse_flags(words, of_the_agent | fields | own, f"{name} {agent}" if agent else name)
    positional = [agent, *positional] if agent else positional
    expected = len(kind.usage.split())
    if len(positional) < expected:
        needed = {"FILE": "a file to write", "TABLE": "a table to read"}.get(kind.usage, "a run folder")
        raise TroupeError(f"`troupe {name}` needs {needed}: troupe {name} {kind.usage}")
    if len(positional) > expected and not kind.usage.endswith("..."):
        advice = f"For an environment, write --env {positional[expected]}." if agent else f"See `troupe {name} --help`."
        raise TroupeError(f"`troupe {name}` did not expect '{positional[expected]}'. {advice}")
    options = Layer({key: values.pop(key) for key in own if key in values}, are_flags=True).convert(own, name)
    if kind.takes == "nothing" and not options.get("accelerator") and "JAX_PLATFORMS" not in os.environ:
        leave_accelerators_free()  # this command trains nothing, and a run may be using them
    kind(**options)(positional, Layer(values, are_flags=True))


def _find_agent(command: str, words: list[str], wants_help: bool) -> str | None:
    """Takes the agent from the first word, or else from the config file."""
    if words and not words[0].startswith("-"):
        return name_or_auto(words.pop(0))
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    if "--config" in words[:-1] and (named := read_mapping(Path(words[words.index("--config") + 1])).get("agent")):
        return name_or_auto(str(named))
    if wants_help:
        return None
    raise TroupeError(
        f"name the agent first, as in `troupe {command} auto --env CartPole-v1`. Beside auto, which chooses for you, "
        f"there are {', '.join(BUILT_IN)}."
    )


def _settings_of_stored_agent(words: list[str]) -> dict[str, Setting]:
    """Returns the named run's agent's settings. With no run, it returns the usual ones, so that flags still parse."""
    stored = next((each.read_config() for each in map(RunFolder, words) if os.path.isfile(each.config_file)), None)
    return settings_of(config_type_of(canonical_name(stored.values["agent"]), [stored]) if stored else OnlineConfig)


if __name__ == "__main__":
    sys.exit(main())
