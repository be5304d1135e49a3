"""From a run's config to its parts. Every role, in every process, builds them here."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..actors.actor import Actor
from ..actors.compiled_policy import CompiledPolicy
from ..actors.variables import VariableClient, VariableSource
from ..configs.run import RunConfig
from ..environments.batched import BatchedEnvironment
from ..environments.opening import open_environment
from ..environments.spaces import EnvironmentSpec
from ..learners.layout import layouts_of, unflatten_all
from ..learners.learner import Learner
from ..replay.adders import Adder, blank_item
from ..replay.items import Item, Trajectory, select
from ..replay.packing import Packer
from ..replay.tables import Prioritized, Sequences
from ..runtime.seeds import Stream
from .factories import make_agent
from .users_losses import with_users_losses

_SMALL_UPDATE = 8_000_000  # the policy's parameters times the steps in a minibatch


class Blueprint:
    def __init__(self, run: RunConfig, config: Any, spec: EnvironmentSpec) -> None:
        self.run, self.config, self.spec = run, config, spec
        self.agent = make_agent(run.agent, config, spec, run.env or f"dataset {run.dataset}")
        self.layouts = layouts_of({name: self.agent.groups[name] for name in self.agent.policy.groups})
        self.unflatten = functools.partial(unflatten_all, self.layouts)

    def policy(self, rank: np.ndarray, seed: Sequence[int], evaluating: bool) -> CompiledPolicy:
        agent = self.agent

        def act(step: Any) -> Any:
            return agent.policy.act(step, agent.config, agent.networks)

        return CompiledPolicy(act, agent.policy.initial_state, self.spec, rank, seed, evaluating)

    @functools.cached_property
    def blank_step(self) -> Trajectory:
        shapes = {name: jax.ShapeDtypeStruct((layout.size,), np.float32) for name, layout in self.layouts.items()}
        return self.policy(np.zeros(1), [0], evaluating=False).blank_step(jax.eval_shape(self.unflatten, shapes))

    def packer(self, example: Item | None = None) -> Packer:
        """For the items that this agent's actors make, or for those like `example`."""
        if example is not None:
            return Packer(jax.tree.map(np.zeros_like, select(example, 0)), self.spec)
        return Packer(blank_item(self.agent.table.items, self.blank_step), self.spec)

    def acting_environment(self, seed: Sequence[int]) -> BatchedEnvironment:
        return open_environment(self.run, self.config.num_envs, seed)

    def actor(
        self, environment: BatchedEnvironment, source: VariableSource, seed: Sequence[int], index: int = 0
    ) -> Actor:
        actors = max(self.run.actors, 1)
        rank = (index % actors + actors * np.arange(environment.count)) / max(actors * environment.count - 1, 1)
        policy = self.policy(rank, seed, evaluating=False)
        return Actor(
            environment, policy, VariableClient(source, self.unflatten, policy.use), Adder(self.agent.table.items)
        )

    def learner(self, packer: Packer) -> Learner:
        agent = with_users_losses(self.agent)
        if agent.table.on_policy and self.run.actors:  # each actor adds its rollout to the batch
            schedule = dataclasses.replace(agent.schedule, batch_size=agent.schedule.batch_size * self.run.actors)
            agent = dataclasses.replace(agent, schedule=schedule)
        weighted = isinstance(agent.table.sampling, Prioritized)
        return Learner(agent, packer.blank, self.run.devices, (self.run.seed, Stream.LEARNER), weighted)

    @property
    def has_small_updates(self) -> bool:
        """Whether one thread is faster than several, which would spend their time waking each other."""
        items, schedule = self.agent.table.items, self.agent.schedule
        steps = schedule.batch_size * (items.length if isinstance(items, Sequences) else 1) / schedule.minibatches
        return steps * sum(layout.size for layout in self.layouts.values()) < _SMALL_UPDATE and not self.spec.has_images

    def describe_policy(self) -> dict[str, Any]:
        """The names and shapes that a snapshot's vectors stand for."""
        return {name: layout.describe() for name, layout in self.layouts.items()}
