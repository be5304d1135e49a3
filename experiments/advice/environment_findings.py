"""The faults of an environment that random play can show."""

from collections.abc import Iterator

import numpy as np

from ...environments.specs.spaces import by_path
from ...environments.specs.spec import EnvironmentSpec
from .findings import Finding
from .play import Steps

SPARSE_REWARD_ADVICE = (
    "Check that `step` returns the reward. If it is only rare, pay for progress towards the goal, start some episodes "
    "near it, or train with --add rnd or --demonstrations."
)
_FEWEST_EPISODES = 5  # of one length, before that counts as fixed
_LONG_PLAY = 20_000  # steps
_SLOW_RESET = 0.02  # seconds


def findings_in(spec: EnvironmentSpec, steps: Steps, replays: tuple[Steps, Steps] | None) -> Iterator[Finding]:
    """Yields the gravest first. `replays` have the seed of `steps`: one with its actions, and one with others."""
    difference = _first_difference(steps, replays[0]) if replays else None
    is_inert = replays and difference is None and _first_difference(steps, replays[1]) is None
    no_effect = list(_actions_have_no_effect(steps, replays[1])) if replays and is_inert else []
    is_alone = not spec.game or len(spec.game.agents) == 1  # The rewards of several agents may cancel out.
    no_reward = list(_no_reward(steps)) if is_alone else []
    # Where nothing moves, that explains a constant reward. Otherwise the actions might have shown in the reward alone.
    stands_still = (steps.observation[1:] == steps.observation[:-1])[~steps.last[:-1]].all()
    yield from no_effect + no_reward if stands_still else no_reward + no_effect
    if stands_still and not no_effect:
        yield from _stale_observation(steps)
    yield from _reset_keeps_state(steps)
    if is_alone:
        yield from _time_limit_as_termination(steps)
    if difference is not None:
        yield Finding(
            "unseeded",
            f"two plays with one seed and the same actions differ from step {difference:,} on, so no run can be "
            "repeated, and a resumed one loses its episodes.",
            "Call `super().reset(seed=seed)` in `reset`, draw only from `self.np_random`, and reset all state there.",
            {"first_different_step": difference},
        )
    if not steps.episodes and steps.reward.size >= _LONG_PLAY:
        yield Finding(
            "never_ends",
            f"no episode ended in {steps.reward.size:,} steps, so training would never see a return or a new start.",
            "Return truncated=True after some steps, or add --env-args max_episode_steps=1000.",
            {"steps": steps.reward.size},
        )
    yield from _unbounded_actions(spec)
    yield from _slow_resets(steps)


def _first_difference(one: Steps, other: Steps) -> int | None:
    length = min(len(one.reward), len(other.reward))
    pairs = ((getattr(each, name)[:length] for each in (one, other)) for name in ("observation", "reward", "last"))
    differs = np.any([(first != second).reshape(length, -1).any(axis=1) for first, second in pairs], axis=0)
    return int(differs.argmax()) if differs.any() else None


def _actions_have_no_effect(steps: Steps, other: Steps) -> Iterator[Finding]:
    length = min(len(steps.action), len(other.action))
    if count := int((steps.action[: length - 1] != other.action[: length - 1]).any(axis=-1).sum()):
        yield Finding(
            "actions_have_no_effect",
            f"from one seed, {count:,} other actions gave the very same observations and rewards.",
            "Check that `step` uses its action, and that it returns the new state and not an old copy.",
            {"different_actions": count},
        )


def _no_reward(steps: Steps) -> Iterator[Finding]:
    """A constant reward still teaches something if episodes terminate sooner or later, as in CartPole."""
    reward, lengths = steps.reward.flat[0], {each.length for each in steps.episodes}
    if (steps.reward == reward).all() and (reward == 0 or len(lengths) < 2 or not steps.terminated.any()):
        yield Finding(
            "no_reward",
            f"the reward was {reward:g} at all {steps.reward.size:,} steps, so no action looked better than another.",
            SPARSE_REWARD_ADVICE,
            {"reward": float(reward), "steps": steps.reward.size},
        )


def _stale_observation(steps: Steps) -> Iterator[Finding]:
    """Nothing has moved within any episode. An observation that is the same in all episodes may be meant to be so."""
    if (within := int((~steps.last[:-1]).sum())) and (steps.observation != steps.observation[0, 0]).any():
        yield Finding(
            "stale_observation",
            f"in {within:,} steps, the observation changed only when an episode began.",
            "Check that `step` builds its observation from the new state, and does not return the one from `reset`.",
            {"steps": within},
        )


def _reset_keeps_state(steps: Steps) -> Iterator[Finding]:
    """A clock that runs on across resets ends one whole episode. All later ones then end at once, or never."""
    ends = np.flatnonzero(steps.last[:, 0])
    if not len(ends) or (length := int(ends[0]) + 1) < _FEWEST_EPISODES:
        return
    rest = len(steps.last) - length
    ends_at_once, never_ends = len(ends) == rest + 1, len(ends) == 1 and not steps.terminated.any()
    if rest > 10 * length and (ends_at_once or never_ends):
        later = "every later one took a single step" if ends_at_once else f"the next did not end in {rest:,}"
        yield Finding(
            "reset_keeps_state",
            f"the first episode took {length:,} steps, and {later}.",
            "Check that `reset` sets the count of steps, and all other state, back to its start.",
            {"first_length": length, "later_steps": rest},
        )


def _time_limit_as_termination(steps: Steps) -> Iterator[Finding]:
    """A limit shows as many episodes that terminate at the greatest length, and few that do so just before."""
    ages = steps.age[steps.terminated]
    longest = steps.age.max()
    count, just_before = int((ages == longest).sum()), int(((ages < longest) & (ages >= longest - 2)).sum())
    if longest < 2 or count < _FEWEST_EPISODES + 2 * just_before or count < (steps.age == longest).sum():
        return
    is_final = steps.age == longest
    final, others = steps.observation[is_final], steps.observation[~is_final]
    is_a_clock = (final == final[0]).all(axis=0)
    # The time shows if the entries that are alike at every final step have those values at no other step.
    if (others[:, is_a_clock] == final[0, is_a_clock]).all(axis=1).any():
        yield Finding(
            "time_limit_as_termination",
            f"{count:,} episodes terminated after exactly {longest + 1:,} steps, and the observation does not show "
            "when that is near. Values then seem to fall to 0 at random.",
            "Return truncated=True at the limit, in place of terminated=True. If the task itself ends then, add the "
            "time that is left to the observation.",
            {"length": int(longest) + 1, "episodes": count},
        )


def _unbounded_actions(spec: EnvironmentSpec) -> Iterator[Finding]:
    for path, space in by_path(spec.action, "action").items():
        if space.is_continuous and not space.is_bounded:
            yield Finding(
                "unbounded_actions",
                f"{path} is {space}. Without bounds its scale is unknown, so agents explore from about -1 to 1.",
                "Give the Box the lowest and highest action that make sense.",
                {"entries": space.size},
            )


def _slow_resets(steps: Steps) -> Iterator[Finding]:
    resets, total = steps.seconds[1:][steps.last[1:].any(axis=1)], steps.seconds[1:].sum()
    if len(resets) > 2 and np.median(resets) > _SLOW_RESET and (share := float(resets.sum() / total)) > 0.8:
        yield Finding(
            "slow_resets",
            f"resets took {share:.0%} of the time, at {np.median(resets):.2g} s each.",
            'Load data once, in `__init__`. If it is the seed that is slow, set metadata["slow_seeding"] = True.',
            {"share_of_time": share, "seconds": float(np.median(resets))},
        )
