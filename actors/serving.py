"""An actor for clients that come and go."""

import collections
import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..runtime.archives import open_saved, write_tree, writing
from ..runtime.errors import TroupeError
from ..runtime.files import PathLike
from .actor import Actor
from .compiled_policy import CompiledPolicy
from .variables import VariableClient

EpisodeId = str | int


@dataclasses.dataclass
class _Lane:
    """Serves one episode after another, as one environment would give them, so that sequences need no padding."""

    actor: Actor
    policy_state: Any


class ServingActor:
    """Serves many episodes in any order, each named by a string or an integer. `Parts.serving_actor` makes it.

    An episode begins with its first `select_action`, and is over once `observe` is told so. Its id is then free again.
    Call it from one thread at a time. `variables` is its `VariableClient`.
    """

    def __init__(
        self, policy: CompiledPolicy, variables: VariableClient, make_actor: Callable[[], Actor], max_episodes: int
    ) -> None:
        self.variables, self._policy = variables, policy
        self._make_actor, self._max_episodes = make_actor, max_episodes
        self._open: dict[EpisodeId, _Lane] = {}
        self._free: collections.deque[_Lane] = collections.deque()  # Reused in turn, to complete their items.

    @property
    def episodes(self) -> list[EpisodeId]:
        """The ids of the open episodes, oldest first."""
        return list(self._open)

    @property
    def env_steps(self) -> int:
        """The steps that it has observed."""
        return sum(lane.actor.env_steps for lane in self._lanes)

    def select_action(self, episode: EpisodeId, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """Does `Actor.select_action` for one episode."""
        episode = _plain_id(episode)
        lane = self._open.get(episode) or self._next_free_lane(episode)
        with self._serving(episode, lane) as actor:
            action = actor.select_action(observation, info)
        if episode not in self._open:  # This comes last, so that a refused observation opens nothing.
            self._open[episode] = self._free.popleft()
        return action

    def observe(
        self,
        episode: EpisodeId,
        observation: Any,
        reward: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Does `Actor.observe` for one episode."""
        with self._serving(episode, self._lane_of(episode)) as actor:
            actor.observe(observation, reward, terminated, truncated, info)
        if actor.is_between_episodes:
            self._free.append(self._open.pop(episode))

    def end_episode(self, episode: EpisodeId) -> None:
        """Ends the episode of a client that has gone, as at a time limit. An unobserved action is dropped."""
        with self._serving(episode, self._lane_of(episode)) as actor:
            actor.end_episodes()
        self._free.append(self._open.pop(episode))

    def save(self, folder: PathLike) -> None:
        """Writes the open episodes with their recurrent state, and the steps that are not yet in the table.

        An action whose result has not been observed is left out, so that client must ask again.
        """
        lanes = []
        for lane in self._lanes:
            with self._serving(None, lane) as actor:
                lanes.append(actor.state() | {"snapshot": None, "policy_calls": self._policy.calls})
        with writing(folder, "serving_actor") as partial:
            write_tree(partial, "serving_actor", {"episodes": self.episodes, "lanes": lanes})

    def restore(self, folder: PathLike) -> None:
        """Loads what `save` wrote, in place of all that is open."""
        saved, lanes = open_saved(folder, "serving_actor").read("serving_actor"), collections.deque[_Lane]()
        for state in saved["lanes"]:
            (actor := self._make_actor()).load_state(state)
            lanes.append(_Lane(actor, self._policy.state))
        self._open, self._free = {episode: lanes.popleft() for episode in saved["episodes"]}, lanes

    @property
    def _lanes(self) -> list[_Lane]:
        return [*self._open.values(), *self._free]

    def _lane_of(self, episode: EpisodeId) -> _Lane:
        if (episode := _plain_id(episode)) not in self._open:
            raise TroupeError(f"episode {episode!r} is not open. It begins with select_action, and has one ending.")
        return self._open[episode]

    def _next_free_lane(self, episode: EpisodeId) -> _Lane:
        if len(self._open) >= self._max_episodes:
            raise TroupeError(
                f"episode {episode!r} cannot begin, since {len(self._open):,} are open. Call end_episode for clients "
                "that have gone, or raise max_episodes."
            )
        if not self._free:
            self._free.append(_Lane(self._make_actor(), self._policy.initial_state))
        return self._free[0]

    @contextlib.contextmanager
    def _serving(self, episode: EpisodeId | None, lane: _Lane) -> Iterator[Actor]:
        """Gives the lane's recurrent state to the policy, which all lanes share."""
        self._policy.state = lane.policy_state
        try:
            yield lane.actor
        except TroupeError as error:
            error.args = (f"episode {episode!r}: {error}".replace("end_episodes", "end_episode"),)
            raise
        finally:
            lane.policy_state = self._policy.state


def _plain_id(episode: object) -> EpisodeId:
    """Converts NumPy's strings and integers, which could not be saved."""
    if not isinstance(episode, str | numbers.Integral):
        raise TroupeError(f"the first argument is the episode's id, a string or an integer, not {episode!r:.60}.")
    return str(episode) if isinstance(episode, str) else int(episode)
