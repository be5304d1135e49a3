"""The compiled loop of a seed whose calls are made together with those of others, under `vmap`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...lockstep import Lockstep
from .loop import Called, Compiled
from .plan import Plan
from .program import RunState

SEEDS = "seeds"


class _Request(NamedTuple):
    call: Any
    state: RunState
    plan: Plan
    scheduled: list[int]


class Vectorized(Compiled):
    """Its program has `SEEDS` as its axis. A copy of another fills the place of a seed that has ended."""

    def __init__(self, lockstep: Lockstep, *arguments: Any) -> None:
        self._lockstep, self._program_name = lockstep, f"program for {lockstep.size} seeds"
        super().__init__(*arguments)

    def _lower(self, call: Callable[..., Any], used_up: Any, learner: Any, plan: Plan) -> Any:
        size = self._lockstep.size

        def call_all(states: list[Any], plan: Plan) -> list[Any]:
            stacked = jax.tree.map(lambda *rows: jnp.stack(rows), *states)
            results = jax.vmap(call, in_axes=(0, 0, None), axis_name=SEEDS)(*stacked, plan)
            return [jax.tree.map(lambda rows, row=row: rows[row], results) for row in range(size)]

        return self._devices.pmap(call_all).lower([(used_up, learner)] * size, plan)

    def _carry_out(self, call: Any, state: RunState, plan: Plan, scheduled: list[int]) -> Called:
        """Runs at one place can follow one plan."""
        place = (id(call), int(plan.start.step), self._table.sampled, self._table.inserted, scheduled[0])
        return self._lockstep.meet(place, _Request(call, state, plan, scheduled), self._serve)

    def _serve(self, requests: Sequence[_Request]) -> list[Called | None]:
        call, _, plan, scheduled = max(requests, key=lambda each: (each.plan.steps.sum(), each.plan.rounds))
        states = [(each.state[1:], each.state.learner) for each in requests]
        results = call(states + states[:1] * (self._lockstep.size - len(states)), self._devices.replicate(plan))
        answers = [self._fetch(state, outcome, scheduled) for state, outcome in results[: len(states)]]
        # One seed's fault cuts the call short for all. The others make it again, from the states that they still have.
        failed = [self._has_failed(each) for each in answers]
        return [
            each if has_failed or not any(failed) else None for each, has_failed in zip(answers, failed, strict=True)
        ]

    def _has_failed(self, called: Called) -> bool:
        counts, faults, _ = called.numbers
        return bool(faults.any() or counts[0, 2] >= self._most_skipped)
