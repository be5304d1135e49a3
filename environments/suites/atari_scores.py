"""Agents may learn from clipped rewards and single lives, but a batch of Atari games is scored by whole games."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from ...runtime.errors import TroupeError
from ..host.pools import Outcome

_PLAIN_RULES: dict[str, Any] = {"reward_clipping": False, "episodic_life": False, "life_loss_info": False}


class LearningRules:
    """What a library would do inside its games, where it would change the score too."""

    def __init__(self, count: int, by_life: bool = False, clips: bool = False) -> None:
        self._by_life, self._clips, self._lives = by_life, clips, np.zeros(count, np.int32)

    def note_lives(self, rows: Sequence[int] | slice, info: Mapping[str, Any]) -> None:
        if self._by_life:
            self._lives[rows] = info["lives"]

    def apply(self, rows: Sequence[int], outcome: Outcome, info: Mapping[str, Any]) -> Outcome:
        if self._by_life:
            outcome = outcome._replace(discount=outcome.discount * (info["lives"] >= self._lives[rows]))
            self.note_lives(rows, info)
        return outcome._replace(reward=np.sign(outcome.score)) if self._clips else outcome


def with_true_score(env: VectorEnv, name: str, is_borrowed: bool) -> tuple[VectorEnv, LearningRules]:
    """A user's `AtariVectorEnv`, made anew if it clips rewards, as it does by default, or ends at a lost life."""
    if (spec := env.unwrapped.spec) is None:
        raise TroupeError(
            f"{name} is an AtariVectorEnv, which does not show whether it clips rewards, so returns may not be the "
            "game's score. Make it with gymnasium.make_vec('ALE/GAME-v5', num_envs, ...), which keeps its arguments."
        )
    clips = bool(spec.kwargs.get("reward_clipping", True))
    by_life = bool(spec.kwargs.get("episodic_life") or spec.kwargs.get("life_loss_info"))
    if clips or by_life:
        if is_borrowed or env is not env.unwrapped:
            raise TroupeError(
                f"{name} clips its rewards or ends at a lost life, so returns would not be the game's score. Make it "
                "with reward_clipping=False and neither episodic_life nor life_loss_info, and learn with "
                "--reward-clip 1. Or pass a function that returns it without wrappers."
            )
        env.close()
        env = gymnasium.make_vec(spec, **_PLAIN_RULES)
    return env, LearningRules(env.num_envs, by_life, clips)
