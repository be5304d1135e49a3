"""Relabelled items against values worked out by hand, and whole runs with them."""

import gymnasium
import numpy as np
import pytest
from goal_toys import BatchLadder, EdgeLadder, EndingLadder, ForgivingLadder, Ladder, PricedLadder, TollLadder
from gymnasium import spaces
from kit import RAW, assert_trees_close, rows_of, some_of, train_small
from toys import box

from troupe.agents import build
from troupe.experiments import evaluate, resume
from troupe.replay import hindsight

SMALL = {"hidden_sizes": [4], "discount": 0.5, "min_replay_size": 1, "batch_size": 10, "hindsight": 4}


def play(env, steps, where="memory", **settings):
    """The relabelled table's size, and many items from it."""
    parts = build("dqn", env, **SMALL | settings)
    with parts.table(where) as table:
        actor = parts.actor(parts.learner(table, shared=False), table)
        observation, _ = env.reset()
        for _ in range(steps):
            observation, reward, terminated, truncated, info = env.step(actor.select_action(observation))
            actor.observe(observation, reward, terminated, truncated, info)
            if terminated or truncated:
                observation, _ = env.reset()
        actor.flush()
        size = table["hindsight"].size()
        return size, table["hindsight"].sample(2000).items if size else None


def by_hand(env, rung, goal, n_step):
    """The reward, discount and next rung of a transition from `rung`."""
    top, reward, discount = rung // 100 * 100 + env.length, 0.0, 1.0
    assert rung < goal <= top, "the goal must be reached later in the same episode"
    for _ in range(n_step):
        rung += 1
        reward += discount * (10 if rung == goal else rung - goal)
        is_end = (isinstance(env, EndingLadder) and rung == goal) or (env.crashes and rung == top)
        discount *= 0 if is_end else 0.5
        if is_end or rung == top:
            break
    return reward, discount, rung


def check_items(env, items, n_step):
    rungs, goals = (items.observation[key][:, 0] for key in ("achieved_goal", "desired_goal"))
    expected = [by_hand(env, rung, goal, n_step) for rung, goal in zip(rungs, goals, strict=True)]
    found = np.stack([items.reward, items.discount, items.next_observation["achieved_goal"][:, 0]], axis=1)
    np.testing.assert_allclose(found, expected)
    np.testing.assert_array_equal(items.next_observation["desired_goal"][:, 0], goals)
    return rungs, goals


@pytest.mark.parametrize(
    ("kind", "length", "crashes", "n_step"),
    [(Ladder, 4, False, 1), (Ladder, 5, True, 3), (EndingLadder, 5, False, 3), (EndingLadder, 1, False, 3)],
)
def test_each_step_is_replayed_with_every_later_goal_of_its_episode(kind, length, crashes, n_step, capsys):
    size, items = play(env := kind(length, crashes), 40 * length, n_step=n_step)
    rungs, goals = check_items(env, items, n_step)
    assert size == 4 * 40 * length
    assert set(zip(rungs % 100, goals % 100, strict=True)) == {(a, b) for b in range(length + 1) for a in range(b)}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("where", ["memory", "reverb"])
def test_items_stay_right_when_replay_wraps_in_mid_episode(where):
    size, items = play(env := Ladder(5), 53, where, n_step=2, replay_size=7)
    assert size == 4 * 7
    assert set(env.top // 100 - check_items(env, items, 2)[0] // 100) == {1, 2}, "the last two that have ended"


def test_an_episode_that_ended_at_its_own_goal_goes_on_under_another():
    class Arrives(EndingLadder):
        def show(self):
            return super().show() | {"desired_goal": np.array([self.top], np.float32)}

        def compute_terminated(self, achieved_goal, desired_goal, info):
            return achieved_goal[0] == desired_goal[0] == self.top

    _, items = play(Arrives(2, crashes=True), 20, n_step=2)
    assert set(zip(items.observation["desired_goal"][:, 0] % 100, items.discount, strict=True)) == {(1, 0.25), (2, 0)}


def test_an_episode_that_never_ends_is_relabelled_in_parts(monkeypatch):
    monkeypatch.setattr(hindsight, "_LONGEST_STRETCH", 6)
    size, items = play(Ladder(90), 15, n_step=1)
    assert size == 4 * 12
    rung, goal = (items.observation[key] % 100 for key in ("achieved_goal", "desired_goal"))
    np.testing.assert_array_equal((goal - 1) // 6, rung // 6)


def test_rewards_that_read_info_get_the_keys_that_the_run_names(refused):
    assert play(TollLadder(1), 1, info=["toll"])[1].reward[0] == 9.75
    with refused("info['toll']", "--info toll"):
        play(TollLadder(1), 1)


def test_a_default_for_a_key_of_info_does_not_stand_in_for_its_value(refused):
    assert play(ForgivingLadder(1), 1, info=["toll"])[1].reward[0] == 9.75
    with refused("info['toll']", "--info toll"):
        play(ForgivingLadder(1), 1)


def test_a_wrapper_that_changes_rewards_is_refused_at_the_first_episode(refused):
    with refused("paid -5.3 for a step where its compute_reward gives -53"):
        play(gymnasium.wrappers.TransformReward(Ladder(), lambda reward: reward / 10), 4)


def test_a_reward_that_differs_by_rounding_alone_is_no_fault(capsys):
    assert play(EdgeLadder(), 12)[0] == 4 * 12
    assert capsys.readouterr().err == ""


def test_methods_that_take_only_batches_give_the_same_items():
    check_items(env := BatchLadder(5), play(env, 50, n_step=3, info=["toll"])[1], 3)


def test_a_crash_while_parking_costs_its_penalty_under_every_goal_and_arriving_ends_the_episode():
    env = gymnasium.make("highway_env:parking-v0")
    parts = build("td3", env, **SMALL | {"n_step": 1, "random_steps": 0})
    actor = parts.actor(parts.learner(table := parts.table()), table)
    (observation, _), has_ended = env.reset(seed=0), False
    while not has_ended:
        actor.select_action(observation)
        observation, reward, has_ended, truncated, info = env.step(np.float32([1, 0]))
        actor.observe(observation, reward, has_ended, truncated)
    assert info["crashed"]
    actor.flush()
    items = table["hindsight"].sample(2000).items
    achieved, goal = (items.next_observation[key] for key in ("achieved_goal", "desired_goal"))
    crashes = (achieved == observation["achieved_goal"].astype(np.float32)).all(axis=1)
    nearness = env.unwrapped.compute_reward(achieved, goal, {})
    assert 0 < crashes.mean() < (nearness > -0.12).mean() < 1
    np.testing.assert_allclose(items.reward, nearness - 5 * crashes, atol=1e-4)
    np.testing.assert_array_equal(items.discount == 0, crashes | (nearness > -0.12))


@pytest.mark.parametrize(
    ("env", "arguments"), [("goal_toys:ladders", {}), ("goal_toys:PureLadder", {"max_episode_steps": 4})]
)
def test_hindsight_works_on_a_batch_in_other_processes_and_in_jax_with_a_limit(env, arguments):
    result = train_small("dqn", env=env, env_args=arguments, hindsight=4, eval_episodes=0)
    assert result.episodes == result.env_steps // 4
    assert result.learner_steps > 0


@pytest.mark.parametrize("is_lent", [False, True])
def test_a_callbacks_calls_reach_the_instance_that_relabels_also_after_a_resume(is_lent):
    PricedLadder.open_instances = 0
    env = {"env": PricedLadder() if is_lent else "goal_toys:PricedLadder"}
    settings = {
        "hindsight": 4,
        "n_step": 1,
        "replay_size": 40,
        "steps": 512,
        "log_every": 64,
        "eval_episodes": 0,
        "num_envs": 1,
    }
    own = {"callbacks": ["goal_toys:raises_the_price"], "loss": "goal_toys:reports_the_best_reward"}
    train_small("dqn", **env, **settings, **own, **RAW, out="run")
    assert rows_of("run")[-1]["learner/best"] == -3
    resume("run", **(env if is_lent else {}), steps=768, quiet=True)
    assert rows_of("run")[-1]["learner/best"] == -3
    assert PricedLadder.open_instances == is_lent


def test_a_restored_actor_relabels_its_unfinished_episodes_as_the_first_would_have():
    def relabelled(pause):
        parts = build("dqn", Ladder(), **SMALL)
        learner = parts.learner(table := parts.table())
        envs = gymnasium.vector.SyncVectorEnv([lambda: Ladder(3), lambda: Ladder(5)], autoreset_mode="SameStep")
        actor, (observation, _) = parts.actor(learner, table, num_envs=2, seed=0), envs.reset()
        for step in range(15):
            if step == pause:
                actor.save("actor")
                (actor := parts.actor(learner, table, num_envs=2, seed=0)).restore("actor")
            observation, *result = envs.step(actor.select_action(observation))
            actor.observe(observation, *result)
        assert table["hindsight"].size() == 4 * 30
        return table["hindsight"].sample(100).items

    assert_trees_close(relabelled(pause=7), relabelled(pause=None))


@pytest.mark.slow
def test_learning_starts_before_an_episode_has_ended_and_then_keeps_its_pace():
    settings = {"env": "goal_toys:Ladder", "steps": 1200, "eval_episodes": 0, "batch_size": 20}
    assert train_small("dqn", **settings | {"steps": 240}, env_args={"length": 90}, hindsight=4).learner_steps > 0
    plain, relabelling = (train_small("dqn", **settings, hindsight=goals).learner_steps for goals in (0, 4))
    assert relabelling == pytest.approx(plain, rel=0.05)


WAYS = {"memory": {}, "actors": {"actors": 2, "replay_shards": 2, "prioritized": True}}


@pytest.mark.parametrize(
    ("agent", "way"),
    some_of(
        [("sac", "actors"), *((agent, "memory") for agent in ("td3", "sac", "ddpg", "d4pg", "crossq", "mpo"))],
        lambda agent, way: (agent, way) == ("td3", "memory"),
    ),
)
def test_with_hindsight_a_point_learns_to_reach_its_goal(agent, way):
    settings = {"env": "goal_toys:Reach", "hidden_sizes": [64, 64], "batch_size": 64, "samples_per_insert": 32}
    settings |= {"discount": 0.8, "critic_learning_rate": 3e-3, "steps": 8000, "hindsight": 4, "eval_episodes": 20}
    settings |= {"min_value": -5, "max_value": 0} if agent == "d4pg" else {}
    result = train_small(agent, **settings, **WAYS[way])
    assert rows_of(result)[-1]["eval_success_rate"] > 0.8


@pytest.mark.parametrize("env", some_of(["FetchReach-v4", "PointMaze_UMaze-v3"], lambda env: "Fetch" in env))
def test_gymnasium_robotics_is_found_by_id_and_agrees_with_its_own_rewards(env):
    result = train_small("td3", env=env, env_args={"max_episode_steps": 8}, hindsight=2, eval_episodes=1)
    assert evaluate(result.folder, episodes=1).success_rate in (0, 1)
    assert result.learner_steps > 0


def test_what_is_missing_is_named_at_the_start(refused):
    class Unequal(Ladder):
        observation_space = spaces.Dict({"achieved_goal": box(1), "desired_goal": box(2)})

    class Silent(Ladder):
        compute_reward = None

    with refused("achieved_goal and desired_goal", "CartPole-v1", "Box("):
        train_small("dqn", env="CartPole-v1", hindsight=4)
    with refused("with achieved_goal,"):
        build("dqn", Ladder(), hindsight=4, observation_keys=["desired_goal"])
    with refused("(1,)", "(2,)"):
        build("dqn", Unequal(), hindsight=4, action_masks="ignore")
    with refused("compute_reward(achieved_goal, desired_goal, info)", "Silent"):
        build("dqn", Silent(), hindsight=4)
    for agent in ("ppo", "r2d2"):
        with refused("--hindsight", f"{agent} does not"):
            build(agent, Ladder(), hindsight=4)
    with refused("shares of hindsight", "batch of 16"):
        train_small("dqn", env="goal_toys:Ladder", hindsight=100)
