"""A function that plays a fixed team or an opponent must keep the game's rules, and its mistakes are named."""

import games
import jax.numpy as jnp
import pytest
from kit import some_of, train_small

from troupe.experiments import evaluate

TIC_TAC_TOE = {"pgx/tic_tac_toe": ("player_0", "player_1"), "pettingzoo/classic/tictactoe-v3": ("player_1", "player_2")}


def first_free(key, observation):
    return jnp.argmax(observation["action_mask"])


def always_the_centre(key, observation):
    return 4


def off_the_board(key, observation):
    return -2


def wrong_key(key, observation):
    return observation["mask"]


def python_if(key, observation):
    return 4 if observation["action_mask"][4] else 0


def train_against(player, env="pgx/tic_tac_toe"):
    teams = dict(zip(("own", "other"), TIC_TAC_TOE[env], strict=True))
    return train_small("ppo", env=env, teams=teams, fixed_teams={"other": player}, steps=64, eval_episodes=0)


@pytest.mark.parametrize("env", TIC_TAC_TOE)
def test_a_fixed_team_that_ignores_the_mask_is_refused(env, refused):
    with refused(f"plays {TIC_TAC_TOE[env][1]} chose an action that the mask forbids"):
        train_against(always_the_centre, env)


def test_a_match_against_illegal_moves_is_refused_and_one_against_legal_moves_is_played(refused):
    run = train_against(first_free)
    assert min(evaluate(run, against=first_free, episodes=4).lengths) >= 5  # the shortest legal game
    with refused("the mask forbids"):
        evaluate(run, against=always_the_centre, episodes=4)


@pytest.mark.parametrize(
    ("player", "words"),
    some_of(
        [
            (off_the_board, ["plays player_1", "outside its space, Discrete(9)"]),
            (wrong_key, ['`return observation["mask"]`', "KeyError: 'mask'"]),
            (python_if, ["`return 4 if observation", "jnp.where"]),
        ],
        lambda player, _: player is not off_the_board,
    ),
)
def test_a_mistake_in_the_function_is_named(player, words, refused):
    with refused(*words):
        train_against(player)


class Misspelled(games.PureParallel):
    def acting(self, state):
        return {name.replace("a_0", "b_0"): flag for name, flag in super().acting(state).items()}


def test_a_misspelled_agent_is_named(refused):
    with refused("nothing for the agent a_0", "b_0"):
        train_small("ppo", env=Misspelled)
