"""A player is whatever can be evaluated or recorded: a run's policy, a plain function, or random play."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...actors.evaluator import Evaluation, play_episodes
from ...actors.function_policy import FunctionPolicy
from ...actors.trained_policy import TrainedPolicy
from ...configs.layers import Layer
from ...configs.run import RunConfig
from ...configs.settings import settings_of
from ...environments.host.batched import Numbered
from ...environments.opening import action_repeat_of, open_environment
from ...environments.specs.reading import REPEAT
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError
from ...runtime.references import is_scripted, refer_to
from ...runtime.user_instances import is_batch, user_instance, width_of
from .comparison import Baseline
from .estimates import Estimate, interval_of_sample

_BASELINE_EPISODES = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairedEvaluation(Evaluation):
    """An evaluation, with that of another player on the same episodes."""

    against: Evaluation

    @property
    def difference(self) -> Estimate:
        """The mean of this player's return minus the other's, with its 95% interval."""
        return interval_of_sample([own - other for own, other in zip(self.returns, self.against.returns, strict=True)])

    @property
    def info_differences(self) -> dict[str, Estimate]:
        """The same for each entry of `info` that both players have."""
        pairs = list(zip(self.episode_info, self.against.episode_info, strict=True))
        return {
            name: interval_of_sample([own.get(name, 0.0) - other.get(name, 0.0) for own, other in pairs])
            for name in self.info
            if name in self.against.info
        }


def name_of_player(player: Any) -> str:
    """Returns a run's folder, `random`, or `MODULE:FUNCTION`."""
    # A loaded policy is callable, but as a plain function it would keep its memory from one episode to the next.
    if isinstance(player, TrainedPolicy) or not (callable(player) or isinstance(player, str | os.PathLike)):
        raise TroupeError(
            f"this takes a run's folder, what `train` returned, or a function, and got {type(player).__name__}."
        )
    return refer_to(player) if callable(player) else os.fspath(player)


def run_for_function(name: str, settings: Mapping[str, Any]) -> RunConfig:
    """Returns the settings with which a function's environment is opened. A setting of None keeps its default."""
    given = Layer({key: value for key, value in settings.items() if value is not None})
    run = RunConfig(**given.convert(settings_of(RunConfig), name))
    if run.env is None:
        raise TroupeError(f"{name} is no run, so it has no environment of its own. Add --env.")
    return run


def repeating(run: RunConfig, spec: EnvironmentSpec, repeat: int) -> RunConfig:
    """Returns the run's settings for evaluation, for a player that holds each action for `repeat` steps."""
    run = dataclasses.replace(run.for_evaluation(), eval_env_args={})
    if action_repeat_of(run, spec) == repeat:
        return run
    return dataclasses.replace(run, env_args=run.env_args | {REPEAT: repeat})


def play_function(
    name: str,
    run: RunConfig,
    spec: EnvironmentSpec | None,
    episodes: int,
    seed: Numbered,
    film: Callable[..., Any] | None = None,
) -> Evaluation:
    """Plays one episode after another, since a controller may remember things between its calls."""
    count = width_of(lent) if is_batch(lent := user_instance(run.env)) else 1
    with contextlib.closing(open_environment(run, count, seed, spec, render=bool(film), limited=True)) as environment:
        policy, watch = FunctionPolicy(name, environment.spec), film and functools.partial(film, environment)
        return play_episodes(environment, policy, episodes, seed, watch)


def baselines_for(players: Sequence[Any], settings: Mapping[str, Any], metric: str) -> list[Baseline]:
    """Plays each player in the environment of a run with these settings, and scores it by what `metric` measures."""
    measured = metric.removeprefix("best_").removeprefix("eval_").removeprefix("episode_")
    kind, _, key = measured.partition("/")
    if kind not in ("return", "length", "success_rate", "info", "info_last"):
        raise TroupeError(f"a function has no {metric}. Use a return, a length, a success rate or a key of info.")
    own = {name: settings.get(name) for name in ("env", "env_args", "observation_keys", "eval_max_steps")}
    own |= {"info": [key] if key else None, "eval_env_args": settings.get("eval_env_args") if "eval_" in metric else {}}
    baselines = []
    for name in map(name_of_player, players):
        if not is_scripted(name):
            raise TroupeError(f"--against takes random or MODULE:FUNCTION here. Name the run {name} among the folders.")
        if not own["env"]:
            raise TroupeError(f"{name} cannot be played, since a run has no environment. Use `troupe estimate`.")
        run = run_for_function(name, own).for_evaluation()
        run = dataclasses.replace(run, env_args=run.env_args | ({REPEAT: 1} if REPEAT in run.env_args else {}))
        played = play_function(name, run, None, _BASELINE_EPISODES, Numbered(0))
        scores = {"return": played.returns, "length": played.lengths}.get(kind)
        if scores is None and measured not in played.info:
            raise TroupeError(f"{run.env} gave {name} no {measured}.")
        scores = scores or tuple(each.get(measured, 0.0) for each in played.episode_info)
        baselines.append(Baseline(name, interval_of_sample(scores), played.episodes))
    return baselines
