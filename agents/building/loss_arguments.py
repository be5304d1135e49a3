"""Makes the arguments of an agent's loss outside any run, so that a user can call and test the loss by itself."""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import dm_env
import jax
import numpy as np

from ...actors.compiled_policy import CompiledPolicy, where_rows
from ...environments.opening import open_environment
from ...environments.specs.observations import allow_all
from ...environments.specs.spaces import MASK, Nest, Space, map_spaces
from ...learners.debugging.eager import eagerly
from ...learners.layout import join_all
from ...learners.recipe import LossInputs
from ...learners.sgd_step import LearnerState, SGDStep
from ...replay.adders import cut_items
from ...replay.items import Item, Trajectory, select, with_info
from ...runtime.errors import TroupeError, suggestion
from ...runtime.seeds import Stream
from ...runtime.user_instances import using_instance, width_of
from ...runtime.users_code import showing_users_frames
from .build import build
from .plan import Plan

_ENDING_CHANCE = 0.1  # of a made-up step. Half of these endings are terminations.


class LossArguments(NamedTuple):
    """The three arguments of a loss, which `loss(*arguments)` passes on."""

    step: LossInputs[Any]
    config: Any
    networks: Any


@showing_users_frames
def loss_arguments(
    agent: str | Callable[..., Any],
    env: Any = None,
    *,
    objective: str | None = None,
    batch: Item | Literal["played", "made up"] = "played",
    **settings: Any,
) -> LossArguments:
    """Return what the loss of an agent's `objective`, by default its first, would get in the first update.

    `agent`, `env` and `settings` are those of `build`. The new policy plays the batch, unless there is a `dataset`.
    With `batch="made up"`, it acts on random observations and gets random rewards, so `env` may be a spec.
    `batch` may also be your own `Transition` or `Trajectory`. The agent's `prepare` steps run on it in every case.
    """
    plan = build(agent, env, **settings).plan
    sgd_step = SGDStep(plan.agent, None)
    state = jax.jit(sgd_step.init)(np.random.SeedSequence([plan.run.seed, Stream.LEARNER]).generate_state(2))
    if isinstance(batch, str):
        if batch not in ("played", "made up"):
            raise TroupeError(f"there is no batch '{batch}'.{suggestion(batch, ['played', 'made up'])}")
        with using_instance(env) as name:
            run = dataclasses.replace(plan.run, env=name if batch == "played" and name is not env else plan.run.env)
            count = width_of(env) if name is not env and batch == "played" else getattr(plan.config, "num_envs", 1)
            batch = _first_batch(dataclasses.replace(plan, run=run), sgd_step, state, count, batch == "played")
    return arguments_on(plan, state, batch, 0.0, objective)


def arguments_on(plan: Plan, state: LearnerState, items: Item, progress: Any, objective: str | None) -> LossArguments:
    sgd_step, name = SGDStep(plan.agent, None), objective or next(iter(plan.agent.objectives))
    step, networks = eagerly(partial(sgd_step.loss_arguments, name=name))(state, items, np.float32(progress))
    return LossArguments(step, plan.agent.config, networks)


def _first_batch(plan: Plan, sgd_step: SGDStep, state: LearnerState, count: int, is_played: bool) -> Item:
    size, random = plan.agent.schedule.batch_size, np.random.default_rng(plan.run.seed)
    if plan.data and is_played:
        return select(plan.data.training, random.integers(plan.data.training.size, size=size))
    items, policy = plan.agent.table.items, plan.policy(np.linspace(0, 1, count), [plan.run.seed], evaluating=False)
    policy.use(join_all(sgd_step.layouts, jax.device_get(state.groups(plan.agent.policy.groups, "params"))))
    length = items.length + (-(-size // count) - 1) * items.period
    if not is_played:
        return select(cut_items(_play(_MadeUp(plan, count, random), policy, length), items), slice(size))
    with contextlib.closing(open_environment(plan.run, count, [plan.run.seed], plan.spec)) as environment:
        return select(cut_items(_play(environment, policy, length), items), slice(size))


def _play(environment: Any, policy: CompiledPolicy, length: int) -> Trajectory:
    steps, version = [], np.zeros(environment.count, np.int32)
    first: Any = np.ones(environment.count, bool)
    for _ in range(length):
        seen, state = environment.observation, policy.state
        action, extras = policy(seen, 0, 0.0)
        kind, reward, discount, following = environment.step(action)
        last, extras = kind == dm_env.StepType.LAST, with_info(extras, environment.info)
        steps.append(Trajectory(seen, action, reward, discount, first, last, following, extras, state, version))
        policy.start_episodes(first := last)
    return jax.tree.map(lambda *rows: np.stack(rows), *steps)


class _MadeUp:
    """Stands in for a batch of environments. Its observations and rewards are random, and every action is allowed."""

    def __init__(self, plan: Plan, count: int, random: np.random.Generator) -> None:
        self._spec, self.count, self._random = plan.spec, count, random
        self.observation, self.info = self._observe(), {key: self._normal() for key in plan.run.info}

    def step(self, action: Nest) -> dm_env.TimeStep:
        chance, following = self._random.random(self.count), self._observe()
        last = chance < _ENDING_CHANCE
        self.observation = where_rows(last, self._observe(), following)
        kind = np.where(last, dm_env.StepType.LAST, dm_env.StepType.MID)
        return dm_env.TimeStep(kind, self._normal(), np.float32(chance > _ENDING_CHANCE / 2), following)

    def _observe(self) -> Nest:
        def draw(space: Space) -> np.ndarray:
            shape = (self.count, *space.shape)
            if space.is_continuous and space.dtype != np.uint8:
                return space.observe(self._random.normal(size=shape).clip(space.low, space.high).astype(space.dtype))
            return space.observe(self._random.integers(space.low, space.high, shape, endpoint=True).astype(space.dtype))

        seen = map_spaces(draw, self._spec.observation)
        return seen | {MASK: allow_all(self._spec, self.count)} if self._spec.has_mask else seen

    def _normal(self) -> np.ndarray:
        return self._random.normal(size=self.count).astype(np.float32)
