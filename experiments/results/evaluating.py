"""`evaluate` plays episodes with a run's policy or a function, alone or against another."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ...actors.evaluator import Evaluation, limit_notice
from ...agents.building.plan import Plan
from ...agents.teams.fixed import scripted_player
from ...configs.run import RunConfig, Which
from ...configs.settings import Setting, whole_number
from ...environments.host.batched import Numbered
from ...environments.opening import action_repeat_of, probe_spec
from ...environments.specs.spec import EnvironmentSpec
from ...learners.layout import Vectors
from ...runtime.errors import TroupeError, warn
from ...runtime.files import PathLike
from ...runtime.interrupts import Interrupts
from ...runtime.references import is_scripted
from ...runtime.seeds import Stream
from ...runtime.user_instances import is_instance_name, using_instance
from ...runtime.users_code import showing_users_frames
from .loading import load, load_all
from .matches import Match, play_match, play_runs, seats_of
from .players import PairedEvaluation, name_of_player, play_function, repeating, run_for_function
from .video import video_writer


@showing_users_frames
def evaluate(
    folder: Any,
    *,
    episodes: int = 10,
    seed: int = 0,
    checkpoint: Which = "last",
    env: Any = None,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    video: PathLike | None = None,
    sample: bool | None = None,
    against: Any = None,
    info: Sequence[str] = (),
) -> Evaluation:
    """Play episodes with a run's policy. The result has `mean_return`, `std_return`, `episodes` and `returns`.

    It also names its `checkpoint` and `checkpoint_steps`, and counts the `cut_episodes` that `max_steps` ended.
    In the place of a run, `folder` may be `"random"`, or a function from one observation to an action.

    `env` is an id, a factory or an instance, in place of the run's. `env_args` go on top of the run's, unless `env`
    is another environment. `sample` draws actions, by default if the run's own evaluations did. `info` names keys of
    the environment's info to add up.

    `against` is another run, `"random"` or a function. It plays the same episodes, and the result is a
    `PairedEvaluation`. In a game, it plays `episodes` from each seat, and the result is a `Match`.
    """
    episodes, seed = whole_number(episodes, "episodes", 1), whole_number(seed, "seed", 0)
    max_steps = None if max_steps is None else whole_number(max_steps, "max_steps", 1)
    keys = Setting("info", tuple[str, ...], ()).convert(info, "info")
    other = None if against is None else name_of_player(against)
    if other and video is not None:
        raise TroupeError("two players cannot be filmed at once. Leave out --video, or --against.")
    with using_instance(env) as name, Interrupts():  # so that SIGTERM too closes the environments
        changes = {"env": name, "env_args": env_args, "eval_max_steps": max_steps, "eval_sample": sample}
        changes |= {"env_workers": 0} if name is not env else {}
        if is_scripted(folder):
            if checkpoint != "last" or sample:
                raise TroupeError(
                    "--checkpoint and --sample are for a run, and a function has neither. Leave them out."
                )
            run, spec = run_for_function(own := name_of_player(folder), changes | {"info": keys}), None
            with video_writer(video, run) if video else contextlib.nullcontext() as film:
                evaluation = play_function(own, run, spec, episodes, Numbered(seed), film)
        else:
            plan, vectors, steps = load_all(folder, checkpoint, changes)
            run, spec = plan.run.without_data(), plan.spec
            run = dataclasses.replace(run, info=tuple(dict.fromkeys([*run.info, *keys])))
            plan, vectors = dataclasses.replace(plan, run=run), plan.for_policy(vectors)
            if other and spec.game:
                evaluation, other = _match(plan, vectors, other, episodes, (seed, Stream.EVALUATION)), None
            else:
                evaluation = _play_run(plan, vectors, episodes, seed, video, is_paired=bool(other))
            evaluation = dataclasses.replace(evaluation, checkpoint=checkpoint, checkpoint_steps=steps)
        if other:
            theirs = _play_other(other, run, spec or probe_spec(run), episodes, seed)
            evaluation = PairedEvaluation(**vars(evaluation), against=theirs)
    for each in [evaluation, *([theirs] if other else [])]:
        if notice := limit_notice(each, run.eval_max_steps):
            warn(notice)
        if missing := [key for key in keys if f"info/{key}" not in each.info]:
            raise TroupeError(f"the info of {run.env} had no '{missing[0]}'. Check its name.")
    return evaluation


def _play_run(
    plan: Plan, vectors: Vectors, episodes: int, seed: int, video: PathLike | None = None, is_paired: bool = False
) -> Evaluation:
    if video is not None:
        with video_writer(video, plan.run.for_evaluation()) as film:
            return plan.evaluator(episodes, environments=1)(vectors, Numbered(seed), film, render=True)
    is_alone = is_instance_name(plan.run.env) or plan.run.eval_episodes == 0  # there may be only one robot
    return plan.evaluator(episodes, 1 if is_alone else None)(vectors, Numbered(seed), on_host=is_paired)


def _play_other(name: str, run: RunConfig, spec: EnvironmentSpec, episodes: int, seed: int) -> Evaluation:
    """Plays in the first player's environment. An action repeat is part of a policy, so each player keeps its own."""
    if is_scripted(name):
        return play_function(name, repeating(run, spec, 1), spec, episodes, Numbered(seed))
    alone = load_all(name, "last")[0]
    run = repeating(run, spec, action_repeat_of(alone.run, alone.spec))
    plan, vectors = load(name, "last", {"env": run.env, "env_args": run.env_args, "env_workers": run.env_workers})
    shared: dict[str, Any] = {key: getattr(run, key) for key in ("env_args", "info", "eval_max_steps")}
    own = dataclasses.replace(plan.run.without_data(), **shared, eval_env_args={})
    return _play_run(dataclasses.replace(plan, run=own), vectors, episodes, seed, is_paired=True)


def _match(plan: Plan, vectors: Vectors, against: str, episodes: int, seed: tuple[int, int]) -> Match:
    spec = plan.spec
    seats_of(spec)  # this refuses a game with nobody to play against
    assert spec.game
    if is_scripted(against):
        return play_match(plan, vectors, scripted_player(against, spec.game.agents, spec), spec, episodes, seed)
    return play_runs((plan, vectors), load(against, "last"), against, episodes, seed)
