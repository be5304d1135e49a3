"""Works out what a run's actors wait for: environments, inference, replay or updates."""

import collections
from collections.abc import Mapping

Seconds = Mapping[str, float]


class Waits:
    def __init__(self) -> None:
        self._before = collections.Counter[str]()

    def shares(self, acting: Seconds, learning: Seconds, idle: float) -> dict[str, float]:
        """Returns the shares of time since the last call. The arguments are totals since the start.

        The time that an actor stood `idle` is divided between replay and updates as the learner's own time is.
        """
        totals = collections.Counter(
            {
                "environments": acting.get("environment", 0.0),
                "inference": acting.get("acting", 0.0) + acting.get("program", 0.0),
                "replay": acting.get("replay", 0.0),
                "idle": idle,
                "drawing": learning.get("replay", 0.0),
                "updating": learning.get("updates", 0.0),
            }
        )
        new, self._before = totals - self._before, totals
        for_replay = new["idle"] * new["drawing"] / (new["drawing"] + new["updating"] or 1)
        seconds = {
            "environments": new["environments"],
            "inference": new["inference"],
            "replay": new["replay"] + for_replay,
            "updates": new["idle"] - for_replay,
        }
        total = sum(seconds.values())
        return {f"waiting/{name}": each / total for name, each in seconds.items()} if total else {}
