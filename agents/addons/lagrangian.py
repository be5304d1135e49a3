"""The Lagrangian add-on keeps each episode's costs within budgets, by charging the agent a price for them.

A controller raises each price while the latest episodes cost too much. Its proportional part damps the swings of a
plain multiplier (Stooke et al., 2020).
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...configs import OnlineConfig, setting
from ...environments import EnvironmentSpec
from ...learners import Group, LossInputs, Prepared, Ratio
from ...replay import Transitions
from ...replay.items import first_steps
from ...runtime import TroupeError
from ..agent import Agent

_RECENT_SHARE, _FEWEST_RECENT_UPDATES = 0.02, 100  # A step counts as recent for this share of the updates so far.
_SLOWER = 10  # The usual sizes follow so many times more slowly than the recent ones.
_LARGEST_LEVEL = 8.0
_AIM = 0.96  # of each budget. A cost nears its aim from above, so aiming at the budget itself might never keep it.


@dataclass(frozen=True)
class LagrangianSettings:
    cost: tuple[str, ...] = setting(("cost",), "Keys of the environment's info that hold each step's costs.")
    budget: tuple[float, ...] = setting((), "For each cost, the most that an episode may have on average.", at_least=0)
    rate: float = setting(1e-3, "How fast a price follows the excess over its budget, for each update.", above=0)
    damping: float = setting(0.3, "Weight of the present excess in a price, beside the sum so far.", at_least=0)

    def __post_init__(self) -> None:
        if len(self.budget) != len(self.cost) or len(set(self.cost)) != len(self.cost) or not self.cost:
            raise TroupeError(
                f"lagrangian needs one budget for each distinct cost, and has {len(self.budget)} for "
                f"{', '.join(self.cost) or 'none'}. Write, for example, --lagrangian-cost cost --lagrangian-budget 10."
            )


class Controller(NamedTuple):
    """`recent` and `usual` are fading sums over the latest steps, of each cost and then of episodes' ends."""

    recent: jax.Array
    usual: jax.Array
    squares: jax.Array  # the mean square of each cost and then of the reward, which converts between their units
    integral: jax.Array  # for each cost
    updates: jax.Array  # of the learner, at the latest batch


def lagrangian(agent: Agent, settings: LagrangianSettings, spec: EnvironmentSpec) -> Agent:
    """Subtracts the priced costs from the rewards. Replay is sampled evenly, or it would misjudge the costs."""
    if not isinstance(agent.config, OnlineConfig):
        raise TroupeError("lagrangian is for an agent that learns from rewards online, such as ppo or sac.")
    keys, budgets = settings.cost, _AIM * np.array(settings.budget, np.float32)

    def charge(step: LossInputs[Any], config: Any, networks: Any) -> Prepared:
        batch, before = step.batch, step.params["lagrangian"]
        info, last = first_steps(step.raw_batch)
        # Replay also holds the steps of old policies, which say nothing of the present one's costs.
        now = step.learner_steps.astype(jnp.float32)
        span = _FEWEST_RECENT_UPDATES + _RECENT_SHARE * now
        weights = jnp.exp((step.raw_batch.version - now) / span).reshape(-1, *[1] * (last.ndim - 1))
        sums = jnp.stack([step.mean(weights * each) for each in (*(info[key] for key in keys), last)])
        squares = jnp.stack(
            [step.mean(jnp.square(each)) for each in (*(batch.info[key] for key in keys), batch.reward)]
        )

        passed = jnp.maximum(now - before.updates, 1.0)
        fast, slow = -jnp.expm1(-passed / span), jnp.maximum(-jnp.expm1(-passed / span / _SLOWER), passed / (now + 1))
        recent = before.recent + jnp.maximum(fast, slow) * (sums - before.recent)
        usual = before.usual + slow * (sums - before.usual)
        squares = before.squares + passed / (now + 1) * (squares - before.squares)
        # The excess has no unit, and lies between about -2 and 2. It is 0 until an episode has ended.
        size = (usual[:-1] + budgets * usual[-1]) / 2
        excess = jnp.where((usual[-1] > 0) & (size != 0), (recent[:-1] - budgets * recent[-1]) / jnp.abs(size), 0.0)
        integral = jnp.clip(before.integral + settings.rate * passed * excess, 0.0, _LARGEST_LEVEL)
        level = jnp.clip(integral + settings.damping * excess, 0.0, _LARGEST_LEVEL)
        units = jnp.sqrt(jnp.where(squares > 0, squares, 1.0))
        prices = jnp.expm1(level) * units[-1] / units[:-1]

        reward, metrics = batch.reward, dict[str, Any]()
        for place, key in enumerate(keys):
            reward -= prices[place] * batch.info[key]
            metrics |= {f"lagrangian/price/{key}": prices[place], f"lagrangian/{key}": Ratio(sums[place], sums[-1])}
        after = Controller(recent, usual, squares, integral, now)
        return Prepared(batch._replace(reward=reward), {"lagrangian": after}, metrics)

    def start(key: jax.Array) -> Controller:
        zeros = jnp.zeros(len(keys) + 1)
        return Controller(zeros, zeros, zeros, zeros[:-1], -jnp.ones(()))

    table = agent.table.sampled_evenly()
    if isinstance(table.items, Transitions):
        table = dataclasses.replace(table, items=dataclasses.replace(table.items, keeps_first_step=True))
    return dataclasses.replace(agent, table=table).extend(groups={"lagrangian": Group(start)}, prepare=charge)
