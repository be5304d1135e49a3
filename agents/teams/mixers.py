"""One value for a team, made of its members' action values: their sum in VDN (Sunehag et al., 2018), and in QMIX a
network that rises with each of them, whose weights depend on the state (Rashid et al., 2018).
"""

import dataclasses
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import rlax

from ...configs.agent import NetworkConfig
from ...configs.built_in.off_policy import DQNConfig
from ...configs.built_in.on_policy import PQNConfig
from ...configs.catalog import BUILT_IN
from ...configs.run import RunConfig
from ...environments.specs.game import REWARDS, STATUS, Status
from ...environments.specs.spaces import Nest, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...learners import Group, Loss, LossInputs, Objective, Prepared
from ...learners.recipe import CallLoss
from ...networks import Network, for_inference, torso
from ...replay import Trajectory, Transitions
from ...replay.adders import cut_items
from ...runtime.errors import TroupeError
from ...runtime.references import resolve
from ..actor_critic import lambda_returns
from ..addons.normalization import normalize_observations
from ..agent import Agent
from ..dqn import make_dqn
from ..pqn import make_pqn
from .learning import TeamLearning
from .team import Team, merged, parted, stacked, where, world_of

_MIXER, _WIDTH, _HYPER_WIDTH = "mixer", 32, 64
_Q_LOSSES = ("q_learning", "double")


class Situation(NamedTuple):
    """A whole team's observation."""

    members: Nest  # [..., members]
    counts: Any  # the same: whether each one's value is part of the team's
    world: Nest


@dataclasses.dataclass(frozen=True)
class MixerNetworks:
    q: Network
    mixer: Network | None  # values [B, members], world -> [B]; None for their sum

    def mix(self, params: Any, values: jax.Array, situation: Situation) -> jax.Array:
        values = jnp.where(situation.counts, values, 0.0)
        return self.mixer(params[_MIXER], values, situation.world) if self.mixer else values.sum(axis=-1)

    def action_values(self, params: Any, situation: Situation) -> jax.Array:
        """[B, members, A]."""
        return parted(self.q(params, merged(situation.members)), len(situation.counts))


def dqn_loss(step: LossInputs[Any], config: DQNConfig, networks: MixerNetworks) -> Loss:
    """DQN's, on the team's value. Each member chooses its own next action."""
    batch, following = step.batch, step.batch.next_observation
    q_t = networks.action_values(step.targets["q"], following)
    chooser = networks.action_values(for_inference(step.params["q"]), following) if config.q_loss == "double" else q_t
    v_t = networks.mix(step.targets, rlax.batched_index(q_t, chooser.argmax(axis=-1)), following)
    q_tm1, td_error = _error(step, networks, batch.reward + batch.discount * v_t)
    losses = rlax.huber_loss(td_error, delta=config.huber_delta)
    return Loss((step.weights * losses).mean(), {"q": q_tm1.mean()}, priorities=jnp.abs(td_error))


def pqn_loss(step: LossInputs[Any], config: PQNConfig, networks: MixerNetworks) -> Loss:
    """PQN's, on the team's value."""
    q_tm1, td_error = _error(step, networks, step.batch.extras["return"])
    return Loss(rlax.l2_loss(td_error).mean(), {"q": q_tm1.mean()})


def _error(step: LossInputs[Any], networks: MixerNetworks, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    now = step.batch.observation
    taken = rlax.batched_index(networks.action_values(step.params["q"], now), step.batch.action)
    q_tm1 = networks.mix(step.params, taken, now)
    return q_tm1, jnp.where(now.counts.any(axis=-1), jax.lax.stop_gradient(target) - q_tm1, 0.0)


def with_mixer(agent: Agent, team: Team, run: RunConfig) -> Agent:
    """Return `agent` with a team's loss in place of its own. `MixerLearning` makes the batches for that loss."""
    config, is_dqn = agent.config, isinstance(agent.config, DQNConfig)
    if not isinstance(config, DQNConfig | PQNConfig) or list(agent.objectives) != ["q"] or team.game.takes_turns:
        raise TroupeError("a mixer is for dqn or pqn, in a game whose agents move at the same time.")
    if config.loss or (isinstance(config, DQNConfig) and (config.random_shift or config.q_loss not in _Q_LOSSES)):
        raise TroupeError("a mixer has its own loss: no loss or random_shift, and q_loss must be q_learning or double.")
    if run.agent not in BUILT_IN:
        _check_nothing_is_dropped(run.agent, config, team.spec)
    mixer = _qmix(team, config) if run.mixer == "qmix" else None
    groups = {**agent.groups, **({_MIXER: Group(mixer.init, target=is_dqn)} if mixer else {})}
    own = agent.objectives["q"]
    objective = dataclasses.replace(
        own, loss=dqn_loss if is_dqn else pqn_loss, groups=[*own.groups, _MIXER] if mixer else own.groups
    )
    return dataclasses.replace(
        agent, networks=MixerNetworks(agent.networks.q, mixer), groups=groups, objectives={"q": objective}
    )


def _check_nothing_is_dropped(name: str, config: DQNConfig | PQNConfig, spec: EnvironmentSpec) -> None:
    """Refuse a user's agent that differs from the built-in one in a part that the mixer replaces."""

    def replaced_parts(agent: Agent) -> dict[str, Any]:
        objective = agent.objectives["q"]
        return {
            "loss": (objective.loss, objective.around, objective.when, list(objective.groups)),
            "prepare step": agent.schedule.prepare,
            "networks": type(agent.networks),
            "kind of items": type(agent.table.items),
        }

    built_in = make_dqn(config, spec) if isinstance(config, DQNConfig) else make_pqn(config, spec)
    theirs, ours = replaced_parts(resolve(name)(config, spec)), replaced_parts(built_in)
    if changed := [part for part in ours if theirs[part] != ours[part]]:
        raise TroupeError(
            f"{name} has its own {' and '.join(changed)}, which a mixer would replace with those for a whole team. "
            "Leave out --mixer, or use the built-in dqn or pqn."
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

    blank = map_spaces(lambda space: np.zeros((1, *space.shape), space.observed_dtype), team.world_spaces)
    return Network(mix, np.zeros((1, team.size), np.float32), blank)


class MixerLearning(TeamLearning):
    """The team is one learner, paid the mean of its members' rewards. Its episode ends when none of them goes on."""

    def prepare(self, step: LossInputs[Trajectory]) -> Prepared:
        agent, own = self._agent, self.own(step)
        steps, params, metrics = self._team_steps(own)
        if isinstance(spec := agent.table.items, Transitions):
            by_time = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps)
            return Prepared(cut_items(by_time, spec), self.named(params), self.named(metrics))
        if spec.reward_clip is not None:
            steps = steps._replace(reward=steps.reward.clip(-spec.reward_clip, spec.reward_clip))
        flat, config = merged(steps), agent.config
        q_t = agent.networks.action_values(for_inference(own.params["q"]), flat.next_observation)
        v_t = agent.networks.mix(own.params, q_t.max(axis=-1), flat.next_observation).reshape(steps.reward.shape)
        returns = lambda_returns(steps, v_t, config.discount, config.trace_decay)
        return Prepared(flat._replace(extras={"return": returns.ravel()}), self.named(params), self.named(metrics))

    def objectives(self) -> dict[str, Objective]:
        def around(call: CallLoss, step: LossInputs[Any], _: Any) -> Loss:
            return call(dataclasses.replace(self.own(step), batch=step.batch[self._team.name]), self._agent.networks)

        return self.named(
            {
                name: dataclasses.replace(each, groups=list(self.named(dict.fromkeys(each.groups))), around=around)
                for name, each in self._agent.objectives.items()
            }
        )

    def _team_steps(self, step: LossInputs[Trajectory]) -> tuple[Trajectory, Any, Any]:
        batch, team = step.batch, self._team
        acts = team.columns(batch.observation[STATUS]) == Status.ACTS
        status = team.columns(batch.next_observation[STATUS])
        goes_on = (status == Status.ACTS) | (status == Status.TRUNCATED)
        seen, following = (team.observe(each, rank=2) for each in (batch.observation, batch.next_observation))
        normalized = Prepared(batch._replace(observation=seen, next_observation=following))
        if self._agent.config.normalize_observations:  # an absent member's blank must not count in the statistics
            present = jax.tree.map(lambda leaf: leaf[acts.argmax(axis=0), *jnp.indices(acts.shape[1:])][None], seen)
            filled = normalized.batch._replace(observation=where(acts, seen, present))
            normalized = normalize_observations(dataclasses.replace(step, batch=filled))

        def situation(members: Nest, counts: jax.Array, observation: Nest) -> Situation:
            return Situation(_members_last(members), _members_last(counts), world_of(observation))

        steps = batch._replace(
            observation=situation(normalized.batch.observation, acts, batch.observation),
            action=_members_last(stacked([batch.action[agent] for agent in team.agents])),
            reward=team.columns(batch.next_observation[REWARDS]).mean(axis=0),
            discount=goes_on.any(axis=0).astype(jnp.float32),
            last=batch.last | ~(status == Status.ACTS).any(axis=0),
            next_observation=situation(normalized.batch.next_observation, goes_on, batch.next_observation),
            extras=(),
            state=(),
            version=jnp.broadcast_to(batch.version[:, None], batch.last.shape),
        )
        return steps, normalized.params, normalized.metrics


def _members_last(tree: Any) -> Any:
    """[members, B, T] as [B, T, members]."""
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, 2), tree)
