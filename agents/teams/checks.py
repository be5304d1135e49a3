"""Refuses what cannot work in a game, and a game's settings where there is none."""

from typing import Any

from ...configs.budgets import budgets_of
from ...configs.built_in.off_policy import AlphaZeroConfig
from ...configs.built_in.offline import DAggerConfig
from ...configs.run import GAME_FIELDS, RunConfig
from ...environments.specs.game import Game
from ...runtime.errors import TroupeError


def check_no_game_settings(run: RunConfig, source: str) -> None:
    plain = RunConfig()
    if name := next((name for name in GAME_FIELDS if getattr(run, name) != getattr(plain, name)), None):
        needed = "an environment in JAX" if name == "planning" else "an environment for several agents"
        raise TroupeError(f"{name} needs {needed}, and {source} is none.")


def check_settings(run: RunConfig, config: Any, game: Game) -> None:
    refused = {name: getattr(run, name) for name in ("dataset", "demonstrations", "hindsight", "expert")}
    refused |= {"dagger": isinstance(config, DAggerConfig), "lagrangian": budgets_of(config)}
    refused |= {"info, where players take turns,": run.info and game.takes_turns}
    refused |= {"accumulate with prioritized": config.accumulate > 1 and getattr(config, "prioritized", False)}
    if name := next((name for name, is_set in refused.items() if is_set), None):
        raise TroupeError(f"{name} is not for games with several agents, or for planning. Leave it out.")
    if run.central_value and not hasattr(config, "value_keys"):
        raise TroupeError(f"central_value is for an agent with a critic, and {run.agent} has none. Try --mixer vdn.")
    is_one_team_in_turns = game.takes_turns and len(game.teams) == 1
    if run.opponents and not (is_one_team_in_turns and len(game.agents) > 1):
        raise TroupeError(
            "opponents are for self-play: a game of turns, with all its players in one team. A game in JAX declares "
            "turns with takes_turns = True."
        )
    if run.planning and not is_one_team_in_turns:
        raise TroupeError(f"{run.agent} plans, which needs a game of turns, with all its players in one team.")
    if isinstance(config, AlphaZeroConfig) and len(game.agents) > 2:
        raise TroupeError(
            f"AlphaZero needs two players, of whom one wins what the other loses, but {run.env} has "
            f"{len(game.agents)}. Train another agent on this game, such as ppo."
        )
    if run.planning and getattr(config, "share_torso", None):
        raise TroupeError("a search sees observations, and not a torso's features. Leave out share_torso.")
