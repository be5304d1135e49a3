"""Loads what a run has learned, with the plan that it belongs to."""

import os
from collections.abc import Mapping
from typing import Any

from ...agents.building.plan import Plan
from ...agents.building.policies import deploy
from ...configs.hyperparameters import with_hyperparameters
from ...configs.layers import load_config
from ...configs.run import RunConfig, Which
from ...configs.settings import Setting, settings_of, whole_number
from ...configs.yaml_text import plain
from ...environments.opening import action_repeat_of, probe_spec, with_masks_of
from ...environments.specs.spec import EnvironmentSpec
from ...learners.layout import Vectors
from ...networks.jax_internals import outside_any_trace
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from ...runtime.users_code import showing_users_frames
from ...runtime.xla.process import prepare_jax
from ..storage.changes import TRAINING_FIELDS, Change, read_changes, undoing
from ..storage.checkpoints import find_policy
from ..storage.run_folder import RunFolder
from ..storage.sweep_file import run_or_winner
from .inferred_spaces import acting_in, check_covers, may_be_inferred


def load(path: PathLike, checkpoint: Which, changes: Mapping[str, Any] | None = None) -> tuple[Plan, Vectors]:
    """Loads a run's plan, with the parameter groups that its policy needs."""
    plan, vectors, _ = load_all(path, checkpoint, changes)
    return plan, plan.for_policy(vectors)


def load_all(
    path: PathLike, checkpoint: Which, changes: Mapping[str, Any] | None = None
) -> tuple[Plan, Vectors, int | None]:
    """Returns a run's plan, all of its parameter groups, and their step. It imports no user's loss or optimiser."""
    checkpoint = Setting("checkpoint", Which, "last").convert(checkpoint, "checkpoint")
    if not isinstance(path, str | os.PathLike):
        raise TroupeError(
            f"this takes a run's folder, or what `train` returned, and got {type(path).__name__}. In a loop of your "
            "own, `parts.policy(learner)` gives a policy to call, or to pass to export_policy."
        )
    folder = RunFolder(run_or_winner(path))
    stored = folder.read_config()
    found, policy = find_policy(folder, checkpoint)
    prepare_jax()
    changes = {key: value for key, value in (changes or {}).items() if value is not None}
    changes_environment = "env" in changes or "env_args" in changes
    if changes_environment:
        changes |= _environment_arguments(folder.load_configs()[0], changes)
    run, config = load_config({**stored.values, "debug": False, **changes}, str(stored.file))
    saved = found.read("policy")
    earlier = undoing(_changes_since(read_changes(folder), saved.get("steps", {}), policy, checkpoint == "last"))
    config = with_hyperparameters(
        config, {name: earlier[name] for name in earlier.keys() - {*TRAINING_FIELDS, *changes}}
    )
    spec, environment = EnvironmentSpec.from_json(saved["spec"]), None
    if run.env and not plain(stored.values.get("env")) and may_be_inferred(spec):
        check_covers(environment := probe_spec(run), spec, run.env)
    plan = Plan.of(run, config, with_masks_of(run, spec) if changes_environment and run.env else spec)
    if plan.describe_policy() != saved["layout"]:
        raise TroupeError(f"the checkpoint in {folder.path} does not fit the networks that its config now describes.")
    plan = acting_in(environment, plan) if environment else plan
    return plan, saved[policy], saved.get("steps", {}).get(policy)


def _changes_since(
    changes: list[Change], steps: Mapping[str, int | None], policy: str, is_newest: bool
) -> list[Change]:
    """Returns the changes that came after a checkpoint's `last` or `best` policy, which must act as it did before them.

    A change at the policy's own step came after it, unless it is the copy that gave a member its newest policy.
    """
    step, copies = steps.get(policy), [each.steps for each in changes if each.copied]
    if step is None:
        # A copy leaves its `last` without a step. Any other policy without one is older than the record of changes.
        step = max(copies, default=0) if policy == "last" and steps else 0
    return [each for each in changes if each.steps > step or (each.steps == step and not (is_newest and each.copied))]


def _environment_arguments(run: RunConfig, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Puts the given arguments on top of the run's. Another environment takes none of the run's."""
    settings = settings_of(RunConfig)
    given = settings["env_args"].convert(changes.get("env_args", {}), "env_args")
    if settings["env"].convert(changes.get("env", run.env), "env") != run.env:
        return {"env_args": given, "eval_env_args": {}}
    kept = {key: value for key, value in run.eval_env_args.items() if key not in given}
    return {"env_args": run.env_args | given, "eval_env_args": kept}


@showing_users_frames
def load_policy(
    folder: PathLike, *, checkpoint: Which = "last", seed: int = 0, action_repeat: int | None = None
) -> Any:
    """Load a run's `last` or `best` policy, or one kept from a step, as a `TrainedPolicy` or a `GamePolicy`.

    `seed` is that of its sampled actions. `action_repeat` is the number of calls for which it holds each action, by
    default as in training. Pass 1 if you repeat its actions yourself.
    """
    with outside_any_trace():  # an environment in JAX may load a policy while it is traced
        return load_and_deploy(folder, checkpoint, action_repeat, whole_number(seed, "seed", 0))


def load_and_deploy(folder: PathLike, checkpoint: Which, repeat: int | None, seed: int = 0, **changes: Any) -> Any:
    """Returns a run's policy, which holds each action for `repeat` steps, or by default for as many as in training."""
    plan, vectors, _ = load_all(folder, checkpoint, changes)
    policy = deploy(plan.agent, plan.spec, vectors, seed)
    if plan.spec.game:
        if repeat not in (None, 1):
            raise TroupeError("action_repeat is for one agent that does not plan, and this policy plays a game.")
        return policy
    if repeat is None:
        try:
            repeat = action_repeat_of(plan.run, plan.spec)
        except TroupeError as error:
            raise TroupeError(
                f"this run has action_repeat in its env_args, and only its environment can tell whether that repeats "
                f"actions by itself: {error} Give action_repeat here too: the run's, or 1 if the environment does."
            ) from None
    policy.action_repeat = whole_number(repeat, "action_repeat", 1)
    return policy
