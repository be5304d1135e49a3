"""`train` and `resume`: settle the config, take the run folder, and start."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..configs.agent import OnlineConfig
from ..configs.layers import Layer, all_settings, settle
from ..configs.run import RunConfig
from ..configs.settings import settings_of, values_of
from ..configs.yaml_text import read_mapping
from ..runtime.errors import TroupeError
from ..runtime.references import refuse_while_importing
from .catalog import canonical_name, config_type, quick_config_type
from .interrupts import Interrupts
from .logs import read_rows
from .run_folder import Result, RunFolder, unused_path

PathLike = str | os.PathLike[str]
FIXED_AT_START = ("agent", "env", "env_args", "dataset", "seed")


@dataclasses.dataclass(frozen=True)
class Invocation:
    """How a run was called, as opposed to what it does."""

    quiet: bool
    starts_actors: bool = True
    owns_process: bool = False  # so it may make choices that outlast it


def train(
    agent: str | Callable[..., Any],
    env: str | Callable[..., Any] | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Train an agent, and return the run's summary.

    `settings` are the fields that `troupe train AGENT --help` lists, with underscores. Those that take a
    `MODULE:NAME` take the function itself too. They override the YAML file `config`, which overrides the preset.
    """
    given = settings if env is None else {"env": env, **settings}
    return start(canonical_name(agent), [*file_layers(config), Layer(given)], out, Invocation(quiet))


def resume(folder: PathLike, *, quiet: bool = False, **settings: Any) -> Result:
    """Go on from a run's last checkpoint. `settings` may change how it runs, such as `steps` or `actors`."""
    return restart(folder, Layer(settings), Invocation(quiet))


def file_layers(path: PathLike | None) -> list[Layer]:
    return [] if path is None else [Layer(read_mapping(Path(path)), str(path))]


def settle_run(agent: str, layers: Sequence[Layer]) -> tuple[RunConfig, Any]:
    """The run's config and a twin of the agent's, found without loading JAX for a built-in agent."""
    for layer in layers:
        if (named := layer.values.get("agent")) and canonical_name(str(named)) != agent:
            raise TroupeError(f"{layer.file or 'the config'} is for the agent {named}, not {agent}.")
    run, config = settle(agent, quick_config_type(agent), layers)
    if not run.dataset and not isinstance(config, OnlineConfig):
        raise TroupeError(f"{agent} learns from recorded episodes. Add --dataset, with a Minari id or an .npz file.")
    if not run.dataset and not run.env:
        raise TroupeError("which environment? Add --env, as in --env CartPole-v1.")
    if run.dataset and Path(run.dataset).exists():  # so that the run resumes from any folder
        run = dataclasses.replace(run, dataset=os.path.abspath(run.dataset))
    return run, config


def start(agent: str, layers: Sequence[Layer], out: PathLike | None, invocation: Invocation) -> Result:
    refuse_while_importing()
    run, config = settle_run(agent, layers)
    folder = RunFolder(unused_path("runs", run) if out is None else out)
    was_there = out is not None and folder.path.exists()
    with Interrupts() as interrupts, folder.created(run, config):
        try:
            return _carry_out(folder, run, config, interrupts, invocation)
        except Exception:
            if not (folder.checkpoints.exists() or any(read_rows(folder.metrics_file))):
                folder.discard(keep_folder=was_there)
            raise


def restart(path: PathLike, changes: Layer, invocation: Invocation) -> Result:
    refuse_while_importing()
    folder = RunFolder(path)
    stored = folder.read_config()
    agent = canonical_name(stored.values["agent"])
    before, _ = settle_run(agent, [stored])
    changed = changes.convert(all_settings(quick_config_type(agent)), agent)
    for key in changed.keys() - (settings_of(RunConfig).keys() - set(FIXED_AT_START)):
        raise TroupeError(f"{changes.spell(key)} cannot change when a run resumes. Start a new run for that.")
    run, config = settle_run(agent, [stored, changes])
    if run.steps < before.steps and run.steps < (
        taken := max((row["steps"] for row in read_rows(folder.metrics_file)), default=0)
    ):
        raise TroupeError(f"this run has already taken {taken:,} steps, and `steps` is its total. Ask for more.")
    with Interrupts() as interrupts, folder.locked():
        return _carry_out(folder, run, config, interrupts, invocation)


def load_config(values: Mapping[str, Any], source: str) -> tuple[RunConfig, Any]:
    """The configs that a complete mapping, such as a run's `config.yaml`, describes."""
    agent = canonical_name(values["agent"])
    return settle(agent, config_type(agent), [Layer(values, source)])


def _carry_out(folder: RunFolder, run: RunConfig, twin: Any, interrupts: Interrupts, invocation: Invocation) -> Result:
    from .assembly import carry_out  # loads JAX, which mistakes in the config need not wait for

    config = config_type(run.agent)(**values_of(twin))
    return carry_out(folder, run, config, interrupts, invocation)
