"""Load what a run has learned, to act with or to evaluate."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ...actors.evaluator import Evaluation
from ...agents.parts import Blueprint
from ...configs.layers import load_config
from ...configs.settings import Setting
from ...environments.observations import BadObservationError, ObservationReader
from ...environments.spaces import EnvironmentSpec, Nest, Space, describe, map_spaces
from ...learners.devices import configure_jax
from ...learners.layout import Vectors
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from ...runtime.seeds import Stream
from ..evaluation import Evaluator, limit_notice
from ..storage.checkpoints import newest_checkpoint
from ..storage.run_folder import RunFolder
from .video import video_writer

Which = Literal["last", "best"]


class Loaded(NamedTuple):
    blueprint: Blueprint
    vectors: Vectors


def load(path: PathLike, checkpoint: Which, changes: Mapping[str, Any] | None = None) -> Loaded:
    """This imports the run's agent and network, if they are the user's, but never its loss or optimiser."""
    checkpoint = Setting("checkpoint", Which, "last").convert(checkpoint, "checkpoint")
    folder = RunFolder(path)
    stored = folder.read_config()
    found = newest_checkpoint(folder.checkpoints, parts=("policy",))
    if found is None:
        raise TroupeError(f"{folder.path} has no checkpoint yet. Let it train longer, or `troupe resume` it.")
    configure_jax()
    changes = {key: value for key, value in (changes or {}).items() if value is not None}
    if "env" in changes:
        changes.setdefault("env_args", {})
    run, config = load_config({**stored.values, **changes}, str(stored.file))
    saved = found.read("policy")
    blueprint = Blueprint(run, config, EnvironmentSpec.from_json(saved["spec"]))
    if blueprint.describe_policy() != saved["layout"]:
        raise TroupeError(f"the checkpoint in {folder.path} does not fit the networks that its config now describes.")
    if saved[checkpoint] is None:
        raise TroupeError(f"{folder.path} has no best checkpoint, because it has not been evaluated.")
    return Loaded(blueprint, saved[checkpoint])


class TrainedPolicy:
    """`policy(observation)` gives an action, both in the environment's own form. Call `reset` between episodes."""

    def __init__(self, loaded: Loaded) -> None:
        self.spec = loaded.blueprint.spec
        self._reader = ObservationReader(self.spec.observation)
        self._policy = loaded.blueprint.policy(np.zeros(1), [0], evaluating=True)
        self._policy.use(loaded.blueprint.unflatten(loaded.vectors))

    def __call__(self, observation: Nest) -> Nest:
        def batch_of_one(_: Space, value: np.ndarray) -> np.ndarray:
            if not np.isfinite(value).all():
                raise BadObservationError("it holds NaN or infinity")
            return np.asarray(value)[None]

        def raw(space: Space, action: np.ndarray) -> Any:
            action = space.to_raw_action(action)[0, ...]
            return int(action) if space.kind == "Discrete" else action

        try:
            batch = map_spaces(batch_of_one, self.spec.observation, self._reader.read(observation))
        except BadObservationError as error:
            raise TroupeError(
                f"the policy takes one observation of {describe(self.spec.observation)}: {error}."
            ) from None
        return map_spaces(raw, self.spec.action, self._policy(batch)[0])

    def reset(self) -> None:
        """Clear the recurrent state."""
        self._policy.state = self._policy.initial_state


def load_policy(folder: PathLike, *, checkpoint: Which = "last") -> TrainedPolicy:
    return TrainedPolicy(load(folder, checkpoint))


def evaluate(
    folder: PathLike,
    *,
    episodes: int = 10,
    seed: int = 0,
    checkpoint: Which = "last",
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    video: PathLike | None = None,
) -> Evaluation:
    """Play episodes with a run's policy. The result has `mean_return`, `std_return`, `episodes` and `returns`."""
    episodes, seed = whole_number(episodes, "episodes", 1), whole_number(seed, "seed", 0)
    max_steps = None if max_steps is None else whole_number(max_steps, "max_steps", 1)
    blueprint, vectors = load(folder, checkpoint, {"env": env, "env_args": env_args, "eval_max_steps": max_steps})
    if video is None:
        evaluation = Evaluator(blueprint, episodes)(vectors, (seed, Stream.EVALUATION))
    else:
        blueprint.run = dataclasses.replace(
            blueprint.run, env=(blueprint.run.env or "").removeprefix("envpool/") or None
        )
        with video_writer(video) as film:
            evaluation = Evaluator(blueprint, episodes, environments=1)(
                vectors, (seed, Stream.EVALUATION), film, render=True
            )
    if notice := limit_notice(evaluation, blueprint.run.eval_max_steps):
        print(f"warning: {notice}", file=sys.stderr)
    return evaluation


def whole_number(value: Any, name: str, at_least: int) -> int:
    return Setting(name, int, None, {"at_least": at_least}).convert(value, name)
