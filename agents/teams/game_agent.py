"""Makes the one `Agent` that plays and learns a whole game, from an agent for each team."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

from ...actors import Decision, Policy, PolicyInputs
from ...configs.layers import load_config
from ...configs.run import RunConfig
from ...environments.games.joint import with_teams
from ...environments.specs.spec import EnvironmentSpec
from ...learners import Group, Loss, LossInputs, Objective, Prepared
from ...learners.recipe import CallLoss
from ...replay import TableSpec, Trajectory
from ...runtime.errors import TroupeError
from ..agent import Agent
from ..factories import make_agent
from .acting import OPPONENTS, act_as_team, decide, initial_team_state, pool_group, refreshed
from .checks import check_settings
from .fixed import Player, scripted_player, trained_player
from .learning import with_members_steps
from .mixers import with_mixer
from .packing import window_for
from .planning import SearchModel
from .team import Team


class LearningTeam:
    """Holds a team's agent. With several teams, the names of its groups, objectives and metrics get a prefix."""

    def __init__(self, name: str, run: RunConfig, config: Any, spec: EnvironmentSpec, source: str) -> None:
        self.team = team = Team(name, spec, run)
        self.prefix, self._run, self._config = f"{name}/" if len(team.game.scored) > 1 else "", run, config
        agent = make_agent(run.agent, team.with_added_keys(config), team.spec, f"team {name} in {source}")
        if agent.side_tables or agent.datasets or agent.table.has_own_adder:
            raise TroupeError(f"{run.agent} has side tables, datasets or an adder of its own, which a team cannot use.")
        self.agent = with_members_steps(agent, team) if run.mixer == "none" else with_mixer(agent, team, run)
        self.pool = {OPPONENTS: pool_group(agent, run.opponents)} if run.opponents else {}
        self.model = SearchModel(run, spec, team, config.reward_clip) if run.planning else None

    def act(self, step: PolicyInputs) -> Decision:
        params, planning = self._own(step.params), self.model.planning_at(step.observation) if self.model else None
        own = dataclasses.replace(step, params={name: params[name] for name in self.agent.policy.groups})
        return act_as_team(self.team, self.agent, dataclasses.replace(own, planning=planning), params.get(OPPONENTS))

    def prepare(self, step: LossInputs[Trajectory]) -> Prepared:
        own = dataclasses.replace(step, params=self._own(step.params), targets=self._own(step.targets))
        prepared = self.agent.schedule.prepare(own, self.agent.config, self.agent.networks)
        period = self._run.opponent_period
        pool = {name: refreshed(own.params[name], own.params, step.progress, period) for name in self.pool}
        params, metrics = self.named({**prepared.params, **pool}), self.named(prepared.metrics)
        return Prepared(prepared.batch, params, metrics, prepared.raw_batch)

    def for_the_game(self, objective: Objective) -> Objective:
        """Returns the objective with the game's names for its groups. Its loss sees only the team's own."""
        name, when = self.team.name, objective.when

        def around(call: CallLoss, step: LossInputs[Any], _: Any) -> Loss:
            step = dataclasses.replace(step, params=self._own(step.params), targets=self._own(step.targets))
            step = dataclasses.replace(step, batch=step.batch[name], raw_batch=step.raw_batch[name])
            loss = objective.around(call, step, self.agent.networks)
            return dataclasses.replace(loss, state=self.named(loss.state))

        groups, own_when = [self.prefix + group for group in objective.groups], when and (lambda each: when(each[name]))
        return dataclasses.replace(objective, groups=groups, around=around, when=own_when)

    def member(self, name: str) -> Agent:
        """Returns the agent of one member, for a loaded policy. It acts on that member's own observations."""

        def act(step: PolicyInputs, config: Any, networks: Any) -> Decision:
            seen = self.team.observe_alone(step.observation, name)
            decision = decide(self.agent, dataclasses.replace(step, observation=seen))
            if step.explaining and self._run.central_value and isinstance(decision.extras, dict):  # It lacks the state.
                return decision._replace(extras={key: each for key, each in decision.extras.items() if key != "value"})
            return decision

        policy = dataclasses.replace(self.agent.policy, act=act)
        return dataclasses.replace(self.agent, config=self._config, policy=policy)  # without the team's added keys

    def searcher(self, params: Any, seed: int) -> Any:
        """Returns the search of a loaded policy, or None if it does not plan."""
        return self.model and jax.jit(functools.partial(self.model.search, self.agent, params, seed), static_argnums=2)

    def named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.prefix + name: value for name, value in values.items()}

    def _own(self, groups: Mapping[str, Any]) -> dict[str, Any]:
        names = (*self.agent.groups, *self.pool)
        return {name: groups[self.prefix + name] for name in names if self.prefix + name in groups}


@dataclasses.dataclass(frozen=True)
class GameNetworks:
    """Stands in the place of a game agent's `networks`. Each loss gets those of its own team."""

    teams: Mapping[str, LearningTeam]
    fixed: Mapping[str, tuple[tuple[str, ...], Player]]  # by team: its agents, and who plays them


def make_game_agent(run: RunConfig, config: Any, spec: EnvironmentSpec, source: str) -> Agent:
    """Builds the run's agent for each team that learns, and joins them. `source` names the environment, for errors."""
    assert spec.game
    check_settings(run, config, spec.game)
    teams = {name: LearningTeam(name, run, config, spec, source) for name in spec.game.scored}
    fixed = {name: (spec.game.teams[name], _player(name, each, spec, source)) for name, each in run.fixed_teams.items()}
    groups, objectives, acting, state = dict[str, Group](), dict[str, Objective](), [], dict[str, Any]()
    for name, each in teams.items():
        groups |= each.named({**each.agent.groups, **each.pool})
        objectives |= each.named({key: each.for_the_game(own) for key, own in each.agent.objectives.items()})
        acting += [each.prefix + group for group in (*each.agent.policy.groups, *each.pool)]
        state[name] = initial_team_state(each.team, each.agent)
    for name, (_, player) in fixed.items():
        groups, acting, state[name] = groups | dict(player.groups), [*acting, *player.groups], player.initial_state
    first, movers = teams[spec.game.scored[0]].agent, len(spec.game.agents) if spec.game.takes_turns else 1
    return Agent(
        config=config,
        networks=GameNetworks(teams, fixed),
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
        if name in networks.teams:
            chosen, extras[name], state[name] = networks.teams[name].act(own)
        else:
            agents, player = networks.fixed[name]
            played, state[name] = player.act(own)
            chosen = {agent: played[agent] for agent in agents}
        actions |= chosen
    return Decision(actions, extras, state)


def prepare(step: LossInputs[Trajectory], config: Any, networks: GameNetworks) -> Prepared:
    batches, params, metrics, raw = {}, dict[str, Any](), dict[str, Any](), {}
    for name, team in networks.teams.items():
        prepared = team.prepare(step)
        batches[name], raw[name] = prepared.batch, prepared.raw_batch
        params, metrics = {**params, **prepared.params}, {**metrics, **prepared.metrics}
    return Prepared(batches, params, metrics, raw)


def _player(team: str, given: str | Mapping[str, Any], spec: EnvironmentSpec, source: str) -> Player:
    """Makes a fixed team's player from a function's name, or from another run's settings. It does not search."""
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
