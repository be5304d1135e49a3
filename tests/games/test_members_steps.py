"""Each agent's steps reach replay once, and a loss sees real steps alone."""

import collections
import contextlib
import functools

import games
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import RAW, rows_of, small, some_of, train_small

from troupe.actors.rollouts import open_for_rollouts
from troupe.agents import Parts
from troupe.agents.building.plan import plan_run
from troupe.agents.teams.packing import pack_sequences, pack_transitions
from troupe.agents.teams.steps import MemberSteps, member_steps
from troupe.configs.layers import Layer, settle
from troupe.replay import Sequences, Trajectory, Transitions
from troupe.replay.items import concatenate, select

GAMES = ("Parallel", "Turns", "PureParallel", "PureTurns")


@pytest.mark.parametrize(("game", "seed"), some_of([(g, s) for g in GAMES for s in range(4)], lambda _, seed: not seed))
def test_every_step_reward_and_ending_reaches_replay_exactly_once(game, seed):
    """Both ways of acting, against one reference. Sequences are short, so many steps span two of them."""
    task, takes_turns = {"env": f"games:{game}", "env_args": {"script_seed": seed}, "num_envs": 1}, "Turns" in game
    run, config = settle("impala", [Layer(small("impala", **task, sequence_length=2, batch_size=1))])
    parts = Parts(plan_run(run, config))
    table, team = parts.table(), parts.agent.networks.teams["a"].team
    actor = parts.actor(parts.learner(table), table, num_envs=1, automatic=False)
    with contextlib.closing(open_for_rollouts(run, 1, [seed], parts.spec)) as environment:
        actor.roll_out(environment, 600, 0)
        actor.flush()
        finished = environment.take_finished()
    items = concatenate([table.sample(1).items for _ in range(table.size())])
    steps, is_real = jax.device_get(member_steps(items, team))
    episodes = np.max([each[items.first][:, 0] for each in items.observation["agents"].values()], axis=0).astype(int)
    assert items.reward.size == 600 and len(finished) >= len(episodes) - 1 > 80

    for agent, rows in enumerate(np.split(np.arange(len(is_real)), 3)):
        own = select(select(steps._replace(state=None), rows), is_real[rows])
        found = zip(
            own.observation[:, 1],
            own.reward,
            own.discount,
            own.first,
            own.last,
            own.next_observation[:, 1],
            strict=True,
        )
        by_episode = [games.steps_in(seed, takes_turns, episode, agent) for episode in episodes]
        expected = [step for each in by_episode for step in each]
        assert len(expected) - len(by_episode[-1]) <= len(own.reward) <= len(expected)
        assert list(found) == expected[: len(own.reward)]
        assert (own.observation[:, 2] == agent).all()
        assert (
            own.action
            == items.action[games.AGENTS[agent]][items.observation["status"][..., agent] == 1][: len(own.action)]
        ).all()
    cut, is_cut = jax.device_get(member_steps(items._replace(last=np.ones_like(items.last)), team))
    assert not takes_turns or is_cut.sum() > is_real.sum()  # as a resume may cut a game, while some wait for their turn
    assert (cut.next_observation[is_cut, 1] > cut.observation[is_cut, 1]).all()  # and none bootstraps from a blank
    for episode, ended in zip(episodes, finished, strict=False):
        mean = games.script(seed, takes_turns)[2][episode].sum() / 3
        assert ended.score == pytest.approx(mean) == ended.info["team_return/a"]


CASES = [
    ("ppo", "PureTurns", {"core": "gru", "core_size": 4}),
    ("dqn", "PureParallel", {"prioritized": True, "teams": {"one": "a_0", "two": ["a_1", "a_2"]}}),
    ("dqn", "Turns", {}),
    ("impala", "Parallel", {"actors": 1}),
    ("ppo", "Parallel", {"actors": 2, "replay": "memory"}),
    ("ppo", "PureTurns", {"opponents": 2, "devices": 2}),
    ("r2d2", "Turns", {"replay": "reverb"}),
    ("sac", "PureTurns", {"actors": 1}),
]


@pytest.mark.parametrize(("agent", "game", "more"), some_of(CASES, lambda *case: case in CASES[:3]), ids=str)
def test_a_users_loss_sees_real_steps_alone_in_every_loop(agent, game, more):
    loss = {"critic" if agent == "sac" else {"dqn": "q", "r2d2": "q"}.get(agent, agent): "games:checked_loss"}
    own = {"loss": loss, "loss_settings": {"takes_turns": "Turns" in game}} | ({"n_step": 1} if agent == "dqn" else {})
    result = train_small(agent, env=f"games:{game}", **RAW, **own, **more, steps=1000)
    shares = [value for row in rows_of(result) for key, value in row.items() if key.endswith("false_share")]
    assert shares and not any(shares) and not result.skipped_updates


@pytest.mark.parametrize(
    ("agent", "more"),
    some_of(
        [("ppo", {}), ("dqn", {"prioritized": True}), ("r2d2", {}), ("td3", {})],
        lambda agent, _: agent == "ppo",
    ),
    ids=str,
)
def test_a_team_of_one_learns_as_the_agent_alone_does(agent, more):
    task = {"env_args": {"continuous": agent == "td3"}, "log_every": 64, **more}
    alone, team = (train_small(agent, env=env, **task) for env in ("pure_toys:Cue", "games:Alone"))
    for one, other in zip(rows_of(alone), rows_of(team), strict=True):
        same = [key for key in one if key.startswith(("learner", "episode", "eval")) and "second" not in key]
        same = [key for key in same if key != "learner/largest_reward"]  # A team's replay holds no n-step sums.
        assert [other[key] for key in same] == pytest.approx([one[key] for key in same], rel=1e-4, abs=1e-6)
    assert any("loss" in key for key in one)


ROWS, TIMES = 4, 6


def numbered(flags, is_recurrent):
    """Each real step observes its row and its number there, and its state is the same."""
    is_real, ends = np.reshape(flags[:-ROWS], (2, ROWS, TIMES))
    number = (100 * np.arange(ROWS)[:, None] + is_real.cumsum(axis=1)).astype(np.float32)
    first = np.zeros_like(ends)
    for row in range(ROWS):
        times = np.flatnonzero(is_real[row])
        first[row, times] = [flags[row - ROWS], *ends[row, times]][: len(times)]
    number, ones = np.where(is_real, number, np.nan), np.ones((ROWS, TIMES), np.float32)
    steps = Trajectory(number, ones, number, ones, first, ends, number + 1, (), number if is_recurrent else (), ones)
    return MemberSteps(steps, is_real)


FLAGS = st.lists(st.booleans(), min_size=2 * ROWS * TIMES + ROWS, max_size=2 * ROWS * TIMES + ROWS)
pack = functools.cache(lambda function, *static: jax.jit(lambda steps, key: function(steps, *static, key)))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(FLAGS, st.booleans(), st.sampled_from([3, TIMES]), st.integers(0, 99))
def test_packed_sequences_join_up_and_start_where_their_state_is_known(flags, is_recurrent, length, seed):
    members = numbered(flags, is_recurrent)
    items, _, could_start = jax.device_get(
        pack(pack_sequences, Sequences(length, length))(members, jax.random.key(seed))
    )
    real = members.steps.observation[members.is_real]
    starts = members.steps.observation[members.is_real & members.steps.first]
    ends = members.steps.observation[members.is_real & members.steps.last]
    if not could_start.any():
        assert members.is_real.sum(axis=1).max() < length and not (len(starts) if is_recurrent else len(real))
        return
    assert np.isin(items.observation, real).all() and items.last[np.isin(items.observation, ends)].all()
    goes_on = ~items.last[:, :-1]
    assert (items.observation[:, 1:] == items.next_observation[:, :-1])[goes_on].all()
    assert (items.first[:, 1:] == items.last[:, :-1]).all()
    if is_recurrent:
        assert np.isin(items.observation[items.first], starts).all() and (items.state == items.observation[:, 0]).all()
    if length == TIMES:
        assert set(members.steps.observation[members.is_real & could_start[:, None]]) <= set(items.observation.ravel())


@settings(max_examples=100, derandomize=True, deadline=None)
@given(FLAGS, st.sampled_from([2, ROWS]), st.integers(0, 99))
def test_packed_transitions_sum_a_members_own_rewards_up_to_its_ending(flags, count, seed):
    members = numbered(flags, False)
    items, rows, could_start = jax.device_get(
        pack(pack_transitions, Transitions(3, 0.5), count)(members, jax.random.key(seed))
    )
    assert (could_start == members.is_real[:, 0]).all()
    if not could_start.any():
        return
    counts = collections.Counter(rows.tolist())
    assert could_start[rows].all() and len(counts) == min(count, could_start.sum()) and np.ptp([*counts.values()]) <= 1
    for item, row in enumerate(rows):
        rewards, ends = (each[row, members.is_real[row]][:3] for each in (members.steps.reward, members.steps.last))
        taken = ends.argmax() + 1 if ends.any() else len(ends)
        assert items.reward[item] == pytest.approx(rewards[:taken] @ 0.5 ** np.arange(taken))
        assert (items.discount[item], items.next_observation[item]) == (0.5**taken, rewards[taken - 1] + 1)
