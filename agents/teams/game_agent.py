"""The one `Agent` that plays and learns a whole game, made of its teams' own."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...actors import Decision, Policy, PolicyInputs
from ...configs.built_in.off_policy import AlphaZeroConfig
from ...configs.layers import load_config
from ...configs.run import RunConfig
from ...environments.games.joint import with_teams
from ...environments.specs.spec import EnvironmentSpec
from ...learners import Group, LossInputs, Objective, Prepared
from ...replay import TableSpec, Trajectory
from ...runtime.errors import TroupeError
from ..agent import Agent
from ..factories import make_agent
from .acting import TeamPolicy
from .checks import check_agent, check_settings
from .fixed import Player, scripted_player, trained_player
from .learning import SearchLearning, TeamLearning
from .mixers import MixerLearning, with_mixer
from .opponents import OPPONENTS, pool_group, refreshed
from .packing import window_for
from .planning import Planner
from .team import Team


class LearningTeam:
    """With several, the names of its groups, objectives and metrics start with its own."""

    def __init__(self, name: str, run: RunConfig, config: Any, spec: EnvironmentSpec, source: str) -> None:
        assert spec.game
        self.team = team = Team(name, spec, run)
        self.prefix = f"{name}/" if len(spec.game.scored) > 1 else ""
        agent = make_agent(run.agent, team.suited(config), team.spec, f"team {name} in {source}")
        check_agent(agent, run.agent)
        self.agent = agent = agent if run.mixer == "none" else with_mixer(agent, team, run)
        self.policy = TeamPolicy(team, agent, self.prefix, run.opponents > 0)
        kind = SearchLearning if isinstance(config, AlphaZeroConfig) else TeamLearning
        self.learning = (kind if run.mixer == "none" else MixerLearning)(
            team, agent, self.prefix, name == spec.game.scored[0]
        )
        self.planner = Planner(run, spec, team) if run.planning else None

    def member(self, name: str) -> Agent:
        """The agent of one member, on that one's own observations."""

        def act(step: PolicyInputs, config: Any, networks: Any) -> Decision:
            seen = dataclasses.replace(step, observation=self.team.observe_alone(step.observation, name))
            decision = self.policy.decide_for_rows(seen)
            if step.explaining and self.team.is_central and isinstance(decision.extras, dict):  # it has not seen all
                return decision._replace(extras={key: each for key, each in decision.extras.items() if key != "value"})
            return decision

        return dataclasses.replace(self.agent, policy=dataclasses.replace(self.agent.policy, act=act))

    def blank_extras(self) -> Any:
        """Return zeros like the extras of one decision, which an agent keeps while it waits."""
        agent, spec = self.agent, self.team.spec

        def decide(key: jax.Array, observation: Any) -> Any:
            params = {name: agent.groups[name].init(key) for name in agent.policy.groups}
            state = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], agent.policy.initial_state)
            zero, own = jnp.zeros(()), jax.tree.map(jnp.asarray, observation)
            step = PolicyInputs(params, own, state, key, zero, zero, jnp.zeros(1), False)
            return self.policy.decide_for_rows(step).extras

        if not self.team.has_waits:
            return ()
        shapes = jax.eval_shape(decide, jax.eval_shape(jax.random.key, 0), spec.blank_observation(1))
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), shapes)


@dataclasses.dataclass(frozen=True)
class GameNetworks:
    """A game agent's `networks`. Each loss gets those of its own team."""

    teams: Mapping[str, LearningTeam]
    fixed: Mapping[str, tuple[tuple[str, ...], Player]]  # by team: its agents, and who plays them
    opponent_period: float


def make_game_agent(run: RunConfig, config: Any, spec: EnvironmentSpec, source: str) -> Agent:
    """`source` names the environment, for errors."""
    assert spec.game
    check_settings(run, config, spec)
    teams = {name: LearningTeam(name, run, config, spec, source) for name in spec.game.scored}
    fixed = {
        name: (spec.game.teams[name], _player(name, given, spec, source)) for name, given in run.fixed_teams.items()
    }
    groups, objectives, acting, state = dict[str, Group](), dict[str, Objective](), [], {}
    for name, each in teams.items():
        pool = {OPPONENTS: pool_group(each.agent, run.opponents)} if run.opponents else {}
        groups |= each.learning.named({**each.agent.groups, **pool})
        acting += [each.prefix + group for group in (*each.agent.policy.groups, *pool)]
        objectives |= each.learning.objectives()
        state[name] = each.policy.initial_state(each.blank_extras())
    for name, (_, player) in fixed.items():
        groups, acting, state[name] = groups | dict(player.groups), [*acting, *player.groups], player.initial_state
    first, movers = next(iter(teams.values())).agent, len(spec.game.agents) if spec.game.takes_turns else 1
    return Agent(
        config=config,
        networks=GameNetworks(teams, fixed, run.opponent_period),
        groups=groups,
        policy=Policy(act, acting, state, first.policy.uses_targets),
        objectives=objectives,
        schedule=dataclasses.replace(first.schedule, prepare=prepare),
        table=TableSpec(window_for(first.table.items, movers), first.table.sampling),
    )


def act(step: PolicyInputs, config: Any, networks: GameNetworks) -> Decision:
    actions, extras, state = dict[str, Any](), {}, {}
    for place, name in enumerate([*networks.teams, *networks.fixed]):
        key = jax.random.fold_in(step.key, 2**22 + place) if place else step.key
        own = dataclasses.replace(step, key=key, state=step.state[name])
        if team := networks.teams.get(name):
            planning = team.planner.planning_at(step.observation) if team.planner else None
            chosen, extras[name], state[name] = team.policy.act(own, planning)
        else:
            agents, player = networks.fixed[name]
            played, state[name] = player.act(own)
            chosen = {agent: played[agent] for agent in agents}
        actions |= chosen
    return Decision(actions, extras, state)


def prepare(step: LossInputs[Trajectory], config: Any, networks: GameNetworks) -> Prepared:
    batches, params, metrics = {}, dict[str, Any](), dict[str, Any]()
    for name, team in networks.teams.items():
        prepared = team.learning.prepare(step)
        batches[name] = prepared.batch
        params.update(prepared.params)
        metrics.update(prepared.metrics)
        if (pool := team.prefix + OPPONENTS) in step.params:
            own = team.learning.own(step).params
            params[pool] = refreshed(step.params[pool], own, step.progress, networks.opponent_period)
    return Prepared(batches, params, metrics)


def _player(team: str, given: str | Mapping[str, Any], spec: EnvironmentSpec, source: str) -> Player:
    """A run's folder has been replaced by its settings when the run began. Its network plays without any search."""
    assert spec.game
    if isinstance(given, str):
        return scripted_player(given, spec.game.teams[team], spec)
    run, config = load_config(given["config"], given["run"])
    run = dataclasses.replace(run, planning=False)
    try:
        agent = make_game_agent(run, config, with_teams(spec, run.teams, run.fixed_teams), source)
    except TroupeError as error:
        raise TroupeError(f"{given['run']} cannot play team {team}: {error}") from None
    return trained_player(agent, f"{team}/fixed/")
