"""Plays a run's policy against another, from every seat."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import dm_env
import jax
import numpy as np

from ...actors import Decision, Policy, PolicyInputs
from ...actors.evaluator import Evaluation, play_episodes
from ...agents.building.plan import Plan
from ...agents.teams.fixed import Player, trained_player
from ...environments.episodes.tally import TEAM_RETURN
from ...environments.games.joint import check_same_game
from ...environments.opening import open_environment
from ...environments.specs.game import STATUS, Status
from ...environments.specs.spaces import Nest
from ...environments.specs.spec import EnvironmentSpec
from ...learners.layout import Vectors, unflatten_all
from ...runtime.errors import TroupeError
from ...runtime.user_instances import is_instance_name

_MOST_ENVIRONMENTS = 50
_OWN, _OTHERS = "own", "others"
THEIRS = "opponent/"


class Record(NamedTuple):
    """The games that were won, drawn and lost. A game is won with a higher return than the others' mean."""

    wins: int
    draws: int
    losses: int

    @property
    def games(self) -> int:
        return sum(self)

    @property
    def win_rate(self) -> float:
        return self.wins / self.games

    @property
    def interval(self) -> tuple[float, float]:
        """Clopper and Pearson's interval, which covers the win rate at least 95 times in 100."""
        from scipy.stats import binomtest  # importing it at the top would add half a second to every run

        low, high = binomtest(self.wins, self.games).proportion_ci()
        return float(low), float(high)

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"{self.wins} won, {self.draws} drawn, {self.losses} lost; "
            f"win rate {self.win_rate:.0%} (95% interval {low:.0%} to {high:.0%})"
        )


@dataclasses.dataclass(frozen=True)
class Match(Evaluation):
    """The result of a match. `returns` are the run's own, `seats` has its `Record` from each seat, and `total` is
    their sum. `repeated_seats` names the seats from which every game was the same one, which then counts once.
    """

    seats: dict[str, Record] = dataclasses.field(default_factory=dict)
    repeated_seats: tuple[str, ...] = ()

    @property
    def total(self) -> Record:
        return Record(*map(sum, zip(*self.seats.values(), strict=True)))


def seats_of(spec: EnvironmentSpec) -> dict[str, tuple[str, ...]]:
    """Returns each seat's agents. A seat is a team that has learned, or one agent if all agents are one team."""
    if not spec.game or len(spec.game.agents) < 2:
        raise TroupeError("--against needs a game for several agents, and this run has one.")
    game = spec.game
    return {name: game.teams[name] for name in game.scored} if len(game.teams) > 1 else {a: (a,) for a in game.agents}


def play_runs(
    own: tuple[Plan, Vectors], other: tuple[Plan, Vectors], name: str, episodes: int, seed: Sequence[int]
) -> Match:
    """Play one loaded run against another, `episodes` games from each seat. `name` names the other run in errors."""
    (plan, vectors), (rival, theirs) = own, other
    check_same_game(rival.spec, plan.spec, name)
    spec = dataclasses.replace(plan.spec, observation=rival.spec.observation | plan.spec.observation)
    both = Vectors(vectors | {THEIRS + group: vector for group, vector in theirs.items()})
    opponent = trained_player(rival.agent, THEIRS, plan.run.eval_sample)
    return play_match(plan, both, opponent, spec, episodes, seed)


def play_match(
    plan: Plan, vectors: Vectors, opponent: Player, spec: EnvironmentSpec, episodes: int, seed: Sequence[int]
) -> Match:
    """Play `episodes` games from each seat. `spec` and `vectors` must have what both sides need."""
    assert spec.game
    own = trained_player(plan.agent, "", plan.run.eval_sample)
    records, played, repeated = {}, [], []
    for place, (seat, agents) in enumerate(seats_of(plan.spec).items()):
        teams = {_OWN: agents, _OTHERS: tuple(each for each in spec.game.agents if each not in agents)}
        sides = dataclasses.replace(spec, game=dataclasses.replace(spec.game, teams=teams, scored=(_OWN,)))
        seated = plan.with_agent(_both(plan, own, opponent, agents), sides)
        evaluation = _play_seat(seated, vectors, episodes, (*seed, place))
        played.append(evaluation)
        repeated += [seat] if evaluation.episodes < episodes else []
        leads = [each[TEAM_RETURN + _OWN] - each[TEAM_RETURN + _OTHERS] for each in evaluation.episode_info]
        records[seat] = Record(*(int((np.sign(leads) == sign).sum()) for sign in (1, 0, -1)))
    names = ("returns", "lengths", "episode_info")
    returns, lengths, info = (sum((getattr(each, name) for each in played), ()) for name in names)
    cut = sum(each.cut_episodes for each in played)
    return Match(returns, lengths, info, cut, seats=records, repeated_seats=tuple(repeated))


def _play_seat(plan: Plan, vectors: Vectors, episodes: int, seed: Sequence[int]) -> Evaluation:
    """Play the games from one seat. If they are all the same game, the result holds that game once."""
    run = plan.run.for_evaluation()
    count = 1 if is_instance_name(run.env) else min(episodes, _MOST_ENVIRONMENTS)
    policy = plan.policy_for_evaluation(count)
    policy.use(unflatten_all(plan.layouts, vectors))
    under_way, finished = [hashlib.sha256() for _ in range(count)], set[bytes]()

    def hash_step(observation: Nest, action: Nest, result: dm_env.TimeStep) -> None:
        """Hashes each game's observations, rewards and moves, until two games have differed."""
        assert plan.spec.game
        for row, is_last in enumerate(result.last() if len(finished) < 2 else ()):
            acts = zip(plan.spec.game.agents, observation[STATUS][row] == Status.ACTS, strict=True)
            moves = [action[agent] for agent, is_acting in acts if is_acting]
            for part in jax.tree.leaves((observation, result.observation, moves)):
                under_way[row].update(np.asarray(part)[row].tobytes())
            if is_last:
                finished.add(under_way[row].digest())
                under_way[row] = hashlib.sha256()

    with contextlib.closing(open_environment(run, count, seed, plan.spec, limited=True)) as environment:
        played = play_episodes(environment, policy, episodes, seed, hash_step)
    if len(finished) > 1:
        return played
    return Evaluation(played.returns[:1], played.lengths[:1], played.episode_info[:1], min(played.cut_episodes, 1))


def _both(plan: Plan, own: Player, opponent: Player, agents: tuple[str, ...]) -> Any:
    """Returns an agent whose policy lets `own` move for `agents`, and `opponent` for the others."""

    def act(step: PolicyInputs, config: Any, networks: Any) -> Decision:
        ours, state = own.act(dataclasses.replace(step, state=step.state[0]))
        their_key = jax.random.fold_in(step.key, 1)
        theirs, other = opponent.act(dataclasses.replace(step, state=step.state[1], key=their_key))
        return Decision({name: (ours if name in agents else theirs)[name] for name in ours}, state=(state, other))

    groups = {**own.groups, **opponent.groups}
    policy = Policy(act, list(groups), (own.initial_state, opponent.initial_state))
    return dataclasses.replace(plan.agent, groups=groups, policy=policy)
