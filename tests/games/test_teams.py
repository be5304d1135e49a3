"""Teams whose agents move at the same time."""

import shutil

import games
import numpy as np
import onnxruntime
import pytest
from kit import CONTINUOUS, ONLINE, flags, rows_of, small, some_of, train_small
from mpe2 import simple_spread_v4
from paper import check, huber, inputs

from troupe.agents import build
from troupe.agents.dqn import DQNConfig
from troupe.agents.teams import mixers
from troupe.cli.main import main
from troupe.experiments import compare, export_policy, load_policy, resume, sweep
from troupe.replay import Transition

CUE = np.ones(1, np.float32)


def test_a_pettingzoo_game_is_trained_evaluated_filmed_loaded_and_exported(capsys):
    words = ["--env", "mpe2.simple_spread_v4:parallel_env", "--central-value", "--steps", "800", "--eval-every=0"]
    assert main(["train", "ppo", *words, "--out=run"]) == 0
    assert "Teams: agent (agent_0 agent_1 agent_2)" in capsys.readouterr().err
    row = rows_of("run")[-1]
    assert row["team_return/agent"] == pytest.approx(row["episode_return"]) and row["episode_length"] == 25
    assert -60 < row["eval_team_return/agent"] < -10
    assert main(["eval", "run", "--episodes=1", "--video=game.gif"]) == 0

    policy, env = load_policy("run"), simple_spread_v4.parallel_env()
    observations, infos = env.reset(seed=0)
    actions = policy(observations, infos)
    assert env.step(actions) and list(actions) == env.agents
    session = onnxruntime.InferenceSession(export_policy("run", "policy.onnx"))
    found = session.run(None, {f"observation/{agent}": seen[None] for agent, seen in observations.items()})
    assert np.ravel(found).tolist() == list(actions.values())


@pytest.mark.parametrize("agent", some_of(ONLINE, lambda agent: agent == "td3"))
def test_every_agent_shares_one_network_between_members_that_must_act_unlike(agent):
    task = {"env": "games:Roles", "env_args": {"continuous": agent in CONTINUOUS}}
    slowly = {"hidden_sizes": [32, 32], "learning_rate": 1e-3}  # or the policy settles before it has told them apart
    slowly |= {"policy_sizes": [32, 32]} if agent == "xqc" else {}
    assert train_small(agent, **task, **slowly, steps=2400).eval_return > 3.5


@pytest.mark.slow
def test_without_their_ids_they_cannot():
    assert train_small("ppo", env="games:Roles", agent_ids=False, steps=1600).eval_return == 2


@pytest.mark.slow
@pytest.mark.parametrize("agent", some_of(["ppo", "r2d2", "sac"], lambda agent: agent == "r2d2"))
def test_each_member_has_a_memory_of_its_own(agent):
    core = {"core": "gru", "core_size": 8, "sequence_length": 4}
    result = train_small(agent, env="games:Roles", env_args={"hidden": True}, **core, steps=6000, eval_episodes=20)
    assert result.eval_return == 4
    policy = load_policy(result)
    first, later = (policy({"agent_0": seen, "agent_1": -seen}) for seen in (CUE, 0 * CUE))
    assert first == later == {"agent_0": 1, "agent_1": 1}


def test_two_teams_learn_side_by_side_and_one_can_be_played_by_an_earlier_run(capsys):
    train_small("ppo", env="games:Signal", steps=6000, eval_episodes=20, entropy_cost=0.01, out="pair")
    row = rows_of("pair")[-1]
    assert row["eval_team_return/speaker"] == row["eval_team_return/listener"] == row["eval_return"] == 1
    assert {"learner/speaker/ppo/loss", "learner/listener/ppo/loss"} <= row.keys()
    assert compare(["pair"], metric="eval_team_return/listener").environments[0].groups[0].scores == [1]
    said = load_policy("pair")["speaker"](CUE)

    words = flags(small("dqn", env="games:Signal", steps=1200, eval_episodes=20))
    assert main(["train", "dqn", *words, "--fixed-teams", "speaker=pair", "--out=run", "--quiet"]) == 0
    shutil.rmtree("pair")
    assert resume("run", steps=1600, quiet=True).eval_return == 1
    policy = load_policy("run")
    assert policy({"speaker": CUE, "listener": np.array([2 * said - 1, 1], "f")}) == {"speaker": said, "listener": 1}


@pytest.mark.parametrize(
    ("speaker", "low", "high"), [(games.honest_speaker, 1, 1), pytest.param("random", 0.3, 0.7, marks=pytest.mark.slow)]
)
def test_a_fixed_team_is_a_function_or_random(speaker, low, high):
    result = train_small("dqn", env="games:Signal", fixed_teams={"speaker": speaker}, steps=1200, eval_episodes=100)
    assert low <= result.eval_return <= high


def test_a_central_value_reads_the_state_and_the_policy_does_not(refused):
    result = train_small("ppo", env="games:Roles", central_value=True, activation="relu", steps=3200)
    policy = load_policy(result)
    inputs_of = {
        name: module["w"].shape[0] for name, module in policy["agent_0"].params()["network"].items() if "torso" in name
    }
    assert result.eval_return == 4 and sorted(inputs_of.values()) == [1 + 2, 1 + 2 + 2]
    with refused("has no value"):
        policy["agent_0"].value(CUE)


@pytest.mark.parametrize(
    ("agent", "mixer"),
    some_of(
        [(a, m) for a in ("dqn", "pqn") for m in ("vdn", "qmix")],
        lambda *case: case in (("dqn", "qmix"), ("pqn", "vdn")),
    ),
)
def test_a_mixer_learns_the_teams_value(agent, mixer):
    task = {"env": "games:Roles", "env_args": {"shared": True}, "normalize_observations": agent == "pqn"}
    result = train_small(agent, **task, mixer=mixer, steps=3200, epsilon_end=0, log_every=400)
    assert result.eval_return == 4 and rows_of(result)[-1]["learner/q"] == pytest.approx(1 / (1 - 0.5), abs=0.15)


@pytest.mark.parametrize("agent", some_of(["ppo", "dqn"], lambda agent: agent == "ppo"))
def test_each_team_has_an_add_on_of_its_own(agent):
    result = train_small(agent, env="games:Signal", add=["rnd"], steps=128, eval_episodes=0, log_every=128)
    logged = {key.split("/")[1] for row in rows_of(result) for key in row if "rnd" in key}
    assert logged == {"speaker", "listener"} and not result.skipped_updates


def test_a_mixers_loss_leaves_absent_members_out():
    random = np.random.default_rng(0)
    params, targets = ({"q": random.normal(size=(12, 3))} for _ in range(2))
    now, later = np.arange(6).reshape(3, 2), np.arange(6, 12).reshape(3, 2)
    acts, goes_on = np.array([[1, 1], [1, 0], [1, 1]], bool), np.array([[1, 1], [1, 1], [0, 1]], bool)
    action, reward, discount = random.integers(3, size=(3, 2)), random.normal(size=3), np.array([0.9, 0.5, 0.9])
    batch = Transition(
        mixers.Situation(now, acts, ()), action, reward, discount, mixers.Situation(later, goes_on, ()), (), ()
    )
    target = reward + discount * (goes_on * targets["q"][later, params["q"][later].argmax(-1)]).sum(1)
    networks = mixers.MixerNetworks(lambda table, row: table[row], None)
    check(
        lambda live: mixers.dqn_loss(inputs(live, targets, batch), DQNConfig(), networks),
        lambda live, _: huber(target - (acts * live["q"][now, action]).sum(1), 1).mean(),
        params,
        ["q"],
    )


@pytest.mark.slow
def test_teams_are_swept_as_one_population_and_warm_started():
    sweep(
        "ppo",
        **{key: value for key, value in small("ppo", env="games:Signal").items() if key != "learning_rate"},
        seeds=2,
        vectorize=True,
        search={"learning_rate": [1e-3, 1e-2]},
        trials=2,
        out="sweep",
        quiet=True,
    )
    assert train_small("ppo", env="games:Signal", init_from="sweep/trial-000/seed-0").learner_steps


@pytest.mark.parametrize(
    ("agent", "settings", "words"),
    [
        ("ppo", {"teams": {"all": "agnet_*"}}, "the pattern 'agnet_*' of all matches no agent"),
        ("ppo", {"teams": {"one": "agent_0"}}, "agent_1 is in no team"),
        ("ppo", {"teams": {"one": "agent_0", "all": "*"}}, "agent_0 is in both one and all"),
        ("ppo", {"teams": {"all": "*"}, "env": "games:Signal"}, "team all shares one network, but observation is Box"),
        ("ppo", {"fixed_teams": {"agents": "random"}}, "no team 'agents'. The teams are agent (agent_0 agent_1)"),
        ("ppo", {"fixed_teams": {"agent": "random"}}, "no team to learn"),
        ("ppo", {"fixed_teams": {"speaker": lambda key, seen: seen}, "env": "games:Signal"}, "returned shape (1,)"),
        ("ppo", {"fixed_teams": {"speaker": lambda key, seen: 2}, "env": "games:Signal"}, "outside its space"),
        (
            "ppo",
            {
                "teams": {"one": "a_0", "two": ["a_1", "a_2"]},
                "fixed_teams": {"one": lambda key, seen: -1},
                "env": "games:Turns",
            },
            "outside its space",
        ),
        ("dqn", {"mixer": "vdn"}, "a mixer needs a shared reward"),
        ("ppo", {"mixer": "vdn"}, "a mixer is for dqn or pqn"),
        ("dqn", {"mixer": "vdn", "q_loss": "quantile"}, "a mixer has its own loss"),
        ("dqn", {"central_value": True}, "dqn has none"),
        ("dqn", {"hindsight": 2}, "hindsight is not for games"),
        ("ppo", {"opponents": 2}, "a game of turns"),
        ("alphazero", {}, "a game of turns"),
        ("alphazero", {"env": "games:FriendlyNim"}, "one wins what the other loses"),
        ("dqn", {"env": "games:Crowd"}, "acting(state) names several"),
        ("alphazero", {"env": "toys:Cue"}, "an environment in JAX"),
        ("ppo", {"env_args": {"action_repeat": 2}}, "is a game"),
        ("ppo", {"central_value": True, "env": "toys:Cue"}, "central_value needs an environment for several agents"),
        ("td3", {}, "the action of team agent in games:Roles is Discrete(2)"),
    ],
)
def test_what_cannot_work_is_refused_by_name(agent, settings, words, refused):
    with refused(words):
        train_small(agent, **{"env": "games:Roles"} | settings)


def test_a_loop_of_ones_own_is_refused(refused):
    with refused("Use `train` for games"):
        build("ppo", "games:Roles")


SUITES = [
    ("jaxmarl/MPE_simple_tag_v3", {}, 26),
    ("jumanji/LevelBasedForaging-v0", {"max_episode_steps": 5}, 5),
    ("pettingzoo.classic.tictactoe_v3:env", {}, None),
    ("pettingzoo/sisl/pursuit-v6", {"max_cycles": 5}, 5),
    ("pettingzoo.butterfly.knights_archers_zombies_v11:parallel_env", {"max_cycles": 5}, 5),
    ("pettingzoo/classic/leduc_holdem-v4", {}, None),
    ("mpe2.simple_adversary_v3:env", {"max_cycles": 2, "continuous_actions": True}, 6),
    ("jaxmarl/SMAX", {"max_episode_steps": 5}, 5),
    ("jumanji/Connector-v3", {"max_episode_steps": 3}, 3),
    ("pgx/kuhn_poker", {}, None),
]


@pytest.mark.parametrize(("env", "arguments", "length"), some_of(SUITES, lambda *case: case in SUITES[2:4]), ids=str)
def test_each_suite_trains_as_it_comes(env, arguments, length):
    result = train_small("ppo", env=env, env_args=arguments, steps=128, eval_episodes=0, central_value=True)
    assert result.learner_steps and not result.skipped_updates
    lengths = {row["episode_length"] for row in rows_of(result) if "episode_length" in row}
    assert lengths == {length} if length else max(lengths) < 12
