"""Mixers are add-ons for DQN and PQN that learn one value for a whole team, made of its members' action values.

In VDN it is their sum (Sunehag et al., 2018). In QMIX it is a network that rises with each of them, and whose weights
depend on the game's state (Rashid et al., 2018).
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import rlax

from ...configs.agent import NetworkConfig
from ...configs.run import RunConfig
from ...environments.specs.game import REWARDS, STATUS, Status
from ...environments.specs.spaces import Nest
from ...environments.specs.spec import EnvironmentSpec
from ...learners import Group, Loss, LossInputs, Objective, Prepared
from ...networks import Network, for_inference, torso
from ...replay import Trajectory, Transitions
from ...replay.adders import cut_items
from ...runtime.errors import TroupeError
from .. import dqn, pqn
from ..actor_critic import lambda_returns
from ..addons.normalization import normalize_observations
from ..addons.reward_size import divide_by_size
from ..agent import Agent
from ..return_range import return_scale
from .packing import with_clipped_rewards
from .team import Team, merged, moved, of_member, parted, stacked, where, world_of

_MIXER, _WIDTH, _HYPER_WIDTH = "mixer", 32, 64


class Situation(NamedTuple):
    """Holds a whole team's observation."""

    members: Nest  # [..., members]
    counts: Any  # [..., members]: whether each one's value is part of the team's
    world: Nest


@dataclasses.dataclass(frozen=True)
class MixerNetworks:
    q: Network
    mixer: Network | None  # values [B, members], world -> [B]; None for their sum

    def mix(self, params: Any, values: jax.Array, situation: Situation) -> jax.Array:
        values = jnp.where(situation.counts, values, 0.0)
        return self.mixer(params[_MIXER], values, situation.world) if self.mixer else values.sum(axis=-1)

    def action_values(self, params: Any, situation: Situation) -> jax.Array:
        """Returns every member's action values [B, members, A]."""
        return parted(self.q(params, merged(situation.members)), len(situation.counts))


def dqn_loss(step: LossInputs[Any], config: dqn.DQNConfig, networks: MixerNetworks) -> Loss:
    """Applies DQN's loss to the team's value. Each member chooses its own next action."""
    batch, following = step.batch, step.batch.next_observation
    q_t = networks.action_values(step.targets["q"], following)
    chooser = networks.action_values(for_inference(step.params["q"]), following) if config.q_loss == "double" else q_t
    v_t = networks.mix(step.targets, rlax.batched_index(q_t, chooser.argmax(axis=-1)), following)
    q_tm1, td_error = _error(step, networks, batch.reward + batch.discount * v_t)
    losses = rlax.huber_loss(td_error, delta=config.huber_delta)
    return Loss((step.weights * losses).mean(), {"q": return_scale(step) * q_tm1.mean()}, priorities=jnp.abs(td_error))


def pqn_loss(step: LossInputs[Any], config: pqn.PQNConfig, networks: MixerNetworks) -> Loss:
    """Applies PQN's loss to the team's value."""
    q_tm1, td_error = _error(step, networks, step.batch.extras["return"])
    return Loss(rlax.l2_loss(td_error).mean(), {"q": return_scale(step) * q_tm1.mean()})


def _error(step: LossInputs[Any], networks: MixerNetworks, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    now = step.batch.observation
    taken = rlax.batched_index(networks.action_values(step.params["q"], now), step.batch.action)
    q_tm1 = networks.mix(step.params, taken, now)
    return q_tm1, jnp.where(now.counts.any(axis=-1), jax.lax.stop_gradient(target) - q_tm1, 0.0)


def with_mixer(agent: Agent, team: Team, run: RunConfig) -> Agent:
    """Returns an agent that takes batches of the game's steps, and learns the team's value from them."""
    _check_nothing_is_dropped(agent, team, run)
    is_dqn, mixer = isinstance(agent.config, dqn.DQNConfig), _qmix(team, agent.config) if run.mixer == "qmix" else None
    added = {_MIXER: Group(mixer.init, target=is_dqn)} if mixer else {}
    steps = [
        functools.partial(_observe_members, team),
        *(each for each in agent.schedule.prepare if each is normalize_observations),
        functools.partial(_join_members, team),
        functools.partial(_cut_transitions if is_dqn else _clip_rewards, agent.table.items),
        *(each for each in agent.schedule.prepare if each is divide_by_size),
        *([] if is_dqn else [_add_returns]),
    ]
    objective = dataclasses.replace(agent.objectives["q"], loss=dqn_loss if is_dqn else pqn_loss, groups=["q", *added])
    return dataclasses.replace(
        agent.with_schedule(prepare=steps),
        networks=MixerNetworks(agent.networks.q, mixer),
        groups={**agent.groups, **added},
        objectives={"q": objective},
    )


def _check_nothing_is_dropped(agent: Agent, team: Team, run: RunConfig) -> None:
    """Refuses an agent that differs from the built-in DQN or PQN in a part that the mixer replaces."""
    config, is_dqn = agent.config, isinstance(agent.config, dqn.DQNConfig)
    if config.add:
        raise TroupeError(f"a mixer makes its own batches, which the add-on {config.add[0]} cannot use. Leave one out.")
    if not (is_dqn or isinstance(config, pqn.PQNConfig)) or list(agent.objectives) != ["q"] or team.game.takes_turns:
        raise TroupeError("a mixer is for dqn or pqn, in a game whose agents move at the same time.")
    if config.loss or (is_dqn and (config.random_shift or config.q_loss not in ("q_learning", "double"))):
        raise TroupeError("a mixer has its own loss: no loss or random_shift, and q_loss must be q_learning or double.")
    loss = {"q_learning": dqn.q_learning_loss, "double": dqn.double_q_loss}[config.q_loss] if is_dqn else pqn.pqn_loss
    own_steps = [each for each in agent.schedule.prepare if each not in (normalize_observations, divide_by_size)]
    is_built_in = {
        "loss": agent.objectives["q"] == Objective(loss, ["q"]),
        "prepare step": own_steps == ([] if is_dqn else [pqn.prepare]),
        "networks": type(agent.networks) in (dqn.DQNNetworks, pqn.PQNNetworks),
        "kind of items": isinstance(agent.table.items, Transitions) == is_dqn,
    }
    if changed := [part for part in is_built_in if not is_built_in[part]]:
        raise TroupeError(
            f"{run.agent} has its own {' and '.join(changed)}, which a mixer would replace with those for a whole "
            "team. Leave out --mixer, or use the built-in dqn or pqn."
        )


def _qmix(team: Team, config: NetworkConfig) -> Network:
    spec = EnvironmentSpec(team.world_spaces, team.spec.action, "ignored")
    plain = NetworkConfig(image_torso=config.image_torso)

    def mix(values: jax.Array, world: Nest) -> jax.Array:
        state = torso(world, spec, plain, for_value=True, layers=hk.LayerNorm(-1, True, True))

        def from_state(size: int) -> jax.Array:
            return hk.nets.MLP([_HYPER_WIDTH, size])(state)

        weights = jnp.abs(from_state(team.size * _WIDTH)).reshape(-1, team.size, _WIDTH)
        hidden = jax.nn.elu((values[..., None] * weights).sum(axis=1) + hk.Linear(_WIDTH)(state))
        return (hidden * jnp.abs(from_state(_WIDTH))).sum(axis=-1) + from_state(1)[:, 0]

    return Network(mix, np.zeros((1, team.size), np.float32), spec.blank_observation(1))


def _observe_members(team: Team, step: LossInputs[Trajectory], config: Any, networks: Any) -> Prepared:
    """Gives observations the shape [members, B, T]. An absent member's is a copy, so that no blank is in statistics."""
    batch, acts = step.batch, team.columns(step.batch.observation[STATUS]) == Status.ACTS
    seen, following = (team.observe(each, rank=2) for each in (batch.observation, batch.next_observation))
    present = stacked([of_member(seen, acts.argmax(axis=0))])
    return Prepared(batch._replace(observation=where(acts, seen, present), next_observation=following))


def _join_members(team: Team, step: LossInputs[Trajectory], config: Any, networks: Any) -> Prepared:
    """Makes the team one learner, paid the mean of its members' rewards. Its episode ends when none of them goes on."""
    batch, now, later = step.batch, step.raw_batch.observation, step.raw_batch.next_observation
    acts, status = team.columns(now[STATUS]) == Status.ACTS, team.columns(later[STATUS])
    goes_on = (status == Status.ACTS) | (status == Status.TRUNCATED)
    steps = batch._replace(
        observation=Situation(moved(batch.observation, 0, 2), moved(acts, 0, 2), world_of(now)),
        action=moved(stacked([batch.action[agent] for agent in team.agents]), 0, 2),
        reward=team.columns(later[REWARDS]).mean(axis=0),
        discount=goes_on.any(axis=0).astype(jnp.float32),
        last=batch.last | ~(status == Status.ACTS).any(axis=0),
        next_observation=Situation(moved(batch.next_observation, 0, 2), moved(goes_on, 0, 2), world_of(later)),
        extras=(),
        state=(),
        version=jnp.broadcast_to(batch.version[:, None], batch.last.shape),
    )
    return Prepared(steps)


def _cut_transitions(spec: Any, step: LossInputs[Trajectory], config: Any, networks: Any) -> Prepared:
    return Prepared(cut_items(moved(step.batch, 1, 0), spec))


def _clip_rewards(spec: Any, step: LossInputs[Trajectory], config: Any, networks: Any) -> Prepared:
    return Prepared(with_clipped_rewards(step.batch, spec))


def _add_returns(step: LossInputs[Trajectory], config: pqn.PQNConfig, networks: MixerNetworks) -> Prepared:
    """Takes the sequences apart into steps, each with the λ-return of the team's greedy value."""
    steps, flat = step.batch, merged(step.batch)
    q_t = networks.action_values(for_inference(step.params["q"]), flat.next_observation)
    v_t = networks.mix(step.params, q_t.max(axis=-1), flat.next_observation).reshape(steps.reward.shape)
    returns = lambda_returns(steps, v_t, config.discount, config.trace_decay)
    return Prepared(flat._replace(extras={"return": returns.ravel()}))
