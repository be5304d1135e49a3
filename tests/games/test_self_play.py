"""Games of turns: self-play, earlier selves, matches and search."""

import json
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pgx
import pytest
from kit import Background, flags, latest, small, train_small

from troupe.agents.building.plan import plan_run
from troupe.agents.teams.acting import refreshed
from troupe.cli.main import main
from troupe.configs.layers import Layer, settle
from troupe.experiments import evaluate, export_policy, load_policy, record, resume
from troupe.experiments.results.matches import Record

NIM = {"env": "games:Nim", "discount": 1}
WINNING = {1: 0, 2: 1, 4: 0, 5: 1, 7: 0}  # from the sticks that are left, to one less than those to take


def perfect(key, sticks):
    return (sticks % 3 == 2).astype(int)


def test_self_play_with_earlier_selves_finds_the_winning_moves(capsys, refused):
    words = flags(small("ppo", **NIM, steps=8000, num_envs=16, entropy_cost=0.03))
    assert main(["train", "ppo", *words, "--opponents", "3", "--out=run", "--quiet"]) == 0
    policy = load_policy("run")
    assert [policy(sticks) for sticks in (2, 4, 5, 7)] == [WINNING[sticks] for sticks in (2, 4, 5, 7)]
    session = onnxruntime.InferenceSession(export_policy("run", "policy.onnx"))
    assert session.run(None, {"observation": np.array([4, 5])})[0].tolist() == [0, 1]

    capsys.readouterr()
    assert main(["eval", "run", "--against", "random", "--episodes", "100", "--json"]) == 0
    seats = json.loads(capsys.readouterr().out)["seats"]
    assert seats["first"]["wins"] > 85 and seats["all seats"]["wins"] + seats["all seats"]["losses"] == 200
    match = evaluate("run", against=perfect, episodes=200)  # a game that starts at 6 is the second player's
    assert match.seats["first"].interval[0] < 0.75 < match.seats["first"].interval[1]
    assert match.seats["second"].interval[0] < 0.25 < match.seats["second"].interval[1]
    assert match.mean_return == pytest.approx(2 * match.total.win_rate - 1)
    with refused("cannot be recorded"):
        record("run", "data.npz")


def test_a_game_that_a_match_only_repeats_counts_once(capsys):
    train_small("ppo", env="games:FixedNim", steps=64, eval_episodes=0, out="run")
    assert main(["eval", "run", "--against", "run", "--episodes", "60"]) == 0
    assert "first: 60 " not in (printed := capsys.readouterr().out) and "were the same game" in printed
    match = evaluate("run", against=perfect, episodes=60)
    assert match.episodes == 2 and match.repeated_seats == ("first", "second")
    assert match.seats["second"] == Record(0, 0, 1) and match.seats["second"].interval == pytest.approx((0, 0.975))
    drawn = evaluate("run", against=perfect, episodes=60, sample=True)  # every result is the same, but not every game
    assert drawn.seats["second"] == Record(0, 0, 60) and not drawn.repeated_seats


def test_a_record_has_clopper_and_pearsons_interval():
    assert Record(10, 0, 0).interval == pytest.approx((0.025**0.1, 1))


def test_the_pool_is_filled_at_first_and_then_loses_its_oldest_in_each_period():
    pool = {"selves": {"policy": np.zeros(3)}, "copies": 0, "period": -1}
    seen = []
    for progress in (0, 0.1, 0.3, 0.4, 0.55, 0.8):
        pool = refreshed(pool, {"policy": 1 + progress}, np.float32(progress), 0.25)
        seen.append(pool["selves"]["policy"])
    np.testing.assert_allclose([seen[1], seen[3], seen[5]], [[1, 1, 1], [1, 1.3, 1], [1.8, 1.3, 1.55]], rtol=1e-6)


def test_an_earlier_self_plays_one_seat_of_half_the_games_and_is_not_learned_from():
    plan = plan_run(*settle("dqn", [Layer(small("dqn", **NIM, opponents=3, epsilon_start=0, epsilon_end=0))]))
    params = {name: plan.agent.groups[name].init(jax.random.key(0)) for name in plan.layouts}
    params["q"]["linear_1"]["b"] = np.array([9.0, 0], "f")
    params["opponents"]["selves"]["q"]["linear_1"]["b"] = np.array([[0, 9.0]] * 3, "f")
    policy, seen = plan.policy(np.zeros(1000), [0], evaluating=False), plan.spec.blank_observation(1000)
    seen["status"][:, 0] = 1
    action, extras, state = jax.jit(policy.decide)(params, seen, policy.state, np.zeros(2, np.uint32), np.zeros(2))
    (members,), (move,) = state.values(), extras.values()
    assert (members.is_opponent.sum(axis=1) <= 1).all()
    np.testing.assert_allclose(members.is_opponent.mean(axis=0), 0.25, atol=0.05)
    assert (action["first"] == members.is_opponent[:, 0]).all() and (move.is_open[:, 0] != action["first"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("env", ["games:Nim", "games:Turns"])
def test_a_killed_and_resumed_self_play_run_ends_as_an_unbroken_one(env):
    steps = 40_000 if env == "games:Nim" else 12_000
    settings = small("ppo", env=env, opponents=2, steps=steps, checkpoint_seconds=0.2)
    with Background("train", "ppo", *flags(settings), "--out=run") as run:
        run.until(lambda: latest("steps") > steps / 5 and list(Path("run/checkpoints").glob("[0-9]*")))
    assert not Path("run/summary.json").exists()
    assert resume("run", quiet=True).params_sha256 == train_small("ppo", **settings).params_sha256


def test_alphazero_learns_nim_and_its_network_alone_beats_another_run(capsys):
    words = flags(small("alphazero", **NIM, steps=2400, simulations=8, num_envs=8))
    assert main(["train", "alphazero", *words, "--out=run", "--quiet"]) == 0
    policy = load_policy("run")
    assert [policy(sticks) for sticks in (2, 4, 5, 7)] == [WINNING[sticks] for sticks in (2, 4, 5, 7)]
    assert policy["first"].value(6) < -0.5 and policy["first"].value(7) > 0.5
    train_small("ppo", **NIM, steps=64, out="novice")
    assert main(["eval", "novice", "--against", "run", "--episodes", "50"]) == 0
    assert "second: " in capsys.readouterr().out
    assert evaluate("run", against="novice", episodes=50).total.wins > 60


@pytest.mark.slow
def test_an_untrained_search_finds_a_win_from_the_games_own_state(refused):
    policy = load_policy(train_small("alphazero", env="pgx/tic_tac_toe", steps=64, simulations=16, eval_episodes=0))
    game = pgx.make("tic_tac_toe")
    for seed in (0, 1, 2, 3):  # which of Pgx's players begins
        state = game.init(jax.random.key(seed))
        for move in (6, 0, 7, 4):
            state = jax.jit(game.step)(state, move)
        assert policy({"observation": state.observation, "action_mask": state.legal_action_mask}, state=state) == 8
    with refused("one of pgx/tic_tac_toe's own"):
        policy({"observation": state.observation, "action_mask": state.legal_action_mask}, state=state.observation)


@pytest.mark.slow
def test_one_agent_plans_too_and_so_do_reverbs_actors():
    assert train_small("alphazero", env="pure_toys:Cue", steps=1600).eval_return == 8
    assert train_small("alphazero", **NIM, actors=1, opponents=2).learner_steps


@pytest.mark.slow
def test_players_with_policies_of_their_own_must_be_named(refused):
    result = train_small("ppo", **NIM, agent_ids=True)
    with refused("Name one of first, second with agent="):
        load_policy(result)(3)
    with refused("with --agent"):
        export_policy(result)
    assert load_policy(result)(3, agent="second") in (0, 1) and export_policy(result, agent="first")
