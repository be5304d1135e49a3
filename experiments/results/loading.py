"""Load what a run has learned, to act with or to evaluate."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ...actors.evaluator import Evaluation, limit_notice
from ...actors.trained_policy import TrainedPolicy
from ...agents.blueprint import Blueprint
from ...configs.layers import load_config
from ...configs.run import RunConfig
from ...configs.settings import Setting, settings_of, whole_number
from ...configs.yaml_text import plain
from ...environments.opening import with_masks_of
from ...environments.spec import EnvironmentSpec
from ...learners.layout import Vectors
from ...runtime.errors import TroupeError, warn
from ...runtime.files import PathLike
from ...runtime.interrupts import Interrupts
from ...runtime.lending import is_lent, lending
from ...runtime.seeds import Stream
from ...runtime.xla import prepare_jax
from ..storage.checkpoints import newest_checkpoint
from ..storage.run_folder import RunFolder
from .video import video_writer

Which = Literal["last", "best"]


class Loaded(NamedTuple):
    blueprint: Blueprint
    vectors: Vectors


def load(path: PathLike, checkpoint: Which, changes: Mapping[str, Any] | None = None) -> Loaded:
    """With the groups that the policy needs."""
    blueprint, vectors = _load_all(path, checkpoint, changes)
    return Loaded(blueprint, blueprint.for_policy(vectors))


def _load_all(path: PathLike, checkpoint: Which, changes: Mapping[str, Any] | None = None) -> Loaded:
    """This imports the run's agent and network, if they are the user's, but never its loss or optimiser."""
    checkpoint = Setting("checkpoint", Which, "last").convert(checkpoint, "checkpoint")
    folder = RunFolder(path)
    stored = folder.read_config()
    found = newest_checkpoint(folder.checkpoints, only="policy")
    if found is None:
        raise TroupeError(f"{folder.path} has no checkpoint yet. Let it train longer, or `troupe resume` it.")
    prepare_jax()
    changes = {key: value for key, value in (changes or {}).items() if value is not None}
    if "env" in changes:
        changes.setdefault("env_args", {})
    if "env_args" in changes:
        _name_dropped_arguments(stored.values, changes)
        changes["eval_env_args"] = {}
    run, config = load_config({**stored.values, **changes}, str(stored.file))
    saved = found.read("policy")
    spec = EnvironmentSpec.from_json(saved["spec"])
    blueprint = Blueprint(run, config, with_masks_of(run, spec) if "env_args" in changes and run.env else spec)
    if blueprint.describe_policy() != saved["layout"]:
        raise TroupeError(f"the checkpoint in {folder.path} does not fit the networks that its config now describes.")
    if saved[checkpoint] is None:
        raise TroupeError(f"{folder.path} has no best checkpoint, because it has not been evaluated.")
    return Loaded(blueprint, saved[checkpoint])


def _name_dropped_arguments(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    own = plain({**(stored.get("env_args") or {}), **(stored.get("eval_env_args") or {})})
    given = settings_of(RunConfig)["env_args"].convert(changes["env_args"], "env_args")
    if dropped := [f"{key}={value}" for key, value in own.items() if key not in given]:
        warn(
            f"this drops the run's environment arguments {' '.join(dropped)}. To keep them, repeat them in --env-args."
        )


def load_policy(folder: PathLike, *, checkpoint: Which = "last", seed: int = 0) -> TrainedPolicy:
    """The `last` or `best` policy of a run. `seed` is that of its sampled actions."""
    blueprint, vectors = _load_all(folder, checkpoint)
    return blueprint.trained_policy(vectors, whole_number(seed, "seed", 0))


def evaluate(
    folder: PathLike,
    *,
    episodes: int = 10,
    seed: int = 0,
    checkpoint: Which = "last",
    env: Any = None,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    video: PathLike | None = None,
    sample: bool | None = None,
) -> Evaluation:
    """Play episodes with a run's policy. The result has `mean_return`, `std_return`, `episodes` and `returns`.

    `env` is an id, a factory or an instance, in place of the run's. `sample` draws actions, by default if the run's
    own evaluations did.
    """
    episodes, seed = whole_number(episodes, "episodes", 1), whole_number(seed, "seed", 0)
    max_steps = None if max_steps is None else whole_number(max_steps, "max_steps", 1)
    with lending(env) as name, Interrupts():  # so that SIGTERM too closes the environments
        changes = {"env": name, "env_args": env_args, "eval_max_steps": max_steps, "eval_sample": sample}
        blueprint, vectors = load(folder, checkpoint, changes | ({"env_workers": 0} if name is not env else {}))
        if video is None:
            is_alone = is_lent(blueprint.run.env) or blueprint.run.eval_episodes == 0  # there may be only one robot
            evaluation = blueprint.evaluator(episodes, 1 if is_alone else None)(vectors, (seed, Stream.EVALUATION))
        else:
            with video_writer(video) as film:
                evaluator = blueprint.evaluator(episodes, environments=1)
                evaluation = evaluator(vectors, (seed, Stream.EVALUATION), film, render=True)
    if notice := limit_notice(evaluation, blueprint.run.eval_max_steps):
        warn(notice)
    return evaluation
