"""Finds a run's newest whole checkpoint, and the newest replay that goes with it.

docs/reference/runs.md has the layout.
"""

import itertools
from pathlib import Path
from typing import Any

from ...configs.run import Which
from ...replay.device.store import StoreShape
from ...replay.saved import saved_shape
from ...replay.tables import Table
from ...runtime.archives import Archive, DamagedError
from ...runtime.errors import TroupeError, warn
from . import format_1
from .run_folder import RunFolder, saved_in

REPLAY = "replay"


class Checkpoint:
    """Holds a checkpoint's `policy` and `training` trees, or `only` one of them, once their checksums have matched."""

    def __init__(self, path: Path, only: str = "") -> None:
        archive, self.path = Archive(path, only), path
        read = format_1.read_part if archive.format == 1 else Archive.read
        self._parts = {name: read(archive, name) for name in ([only] if only else ["policy", "training"])}

    def read(self, part: str) -> Any:
        return self._parts[part]

    def replay_back_end(self) -> str | None:
        return self._replay_state().get("back_end")

    def replay_shape(self) -> StoreShape | None:
        """Return the shape of the saved replay, if it was on a device."""
        return saved_shape(self._replay_state().get("rings", [{}])[0])

    def has_items_in(self, side_table: str) -> bool:
        return bool(self._replay_state().get("counts", {}).get(side_table, {}).get("inserted"))

    def _replay_state(self) -> dict[str, Any]:
        """Return the description of the replay that `restore_replay` will try first."""
        if old := self._parts["training"].get(REPLAY):
            return old
        for path in self._with_replay():
            try:
                return Archive(path / REPLAY, "table").read("table")
            except DamagedError:  # `restore_replay` warns of it
                continue
        return {}

    def restore_replay(self, table: Table, run_id: str | None) -> None:
        """Fill the table from this checkpoint or an earlier one. A queue takes no earlier one, which is stale."""
        if self._parts["training"].get(REPLAY):
            format_1.restore_table(table, self._parts["training"].pop(REPLAY), self.path, run_id)
            return
        for path in self._with_replay():
            if path != self.path and table.pace.consumes:
                break
            try:
                table.restore(path / REPLAY)
            except DamagedError as error:
                warn(str(error))
                continue
            if path != self.path:
                older = f"{path.name}'s is used, with {table.size():,} items"
                warn(f"{self.path} has no replay, so {older}. The run will differ from an unbroken one.")
            return
        if not table.pace.consumes:
            warn("no checkpoint of this run holds its replay, so that fills anew. What was learned is kept.")

    def _with_replay(self) -> list[Path]:
        """Return this checkpoint and the earlier ones that hold replay, newest first."""
        earlier = [path for path in saved_in(self.path.parent) if int(path.name) <= int(self.path.name)]
        return [path for path in reversed(earlier) if (path / REPLAY).is_dir()]


def newest_checkpoint(folder: Path, only: str = "") -> Checkpoint | None:
    """Return the newest whole checkpoint, or None if there has never been one. The run may still be saving."""
    damaged: list[Path] = []
    while remaining := [path for path in saved_in(folder) if path not in damaged]:
        try:
            return Checkpoint(remaining[-1], only)
        except DamagedError as error:
            if remaining[-1].exists():  # else the run has just replaced it with a newer one
                damaged.append(remaining[-1])
                warn(f"checkpoint {error} {'Using the one before.' if remaining[1:] else 'There is none before it.'}")
    if damaged:
        raise TroupeError(f"every checkpoint in {folder} is damaged.")
    return None


def next_checkpoint(folder: Path) -> Path:
    saved = saved_in(folder)
    return folder / f"{int(saved[-1].name) + 1 if saved else 1:06d}"


def find_policy(folder: RunFolder, which: Which) -> tuple[Checkpoint, str]:
    """Return the checkpoint that holds a policy, and whether that is its `last` or its `best`."""
    if (newest := newest_checkpoint(folder.checkpoints, only="policy")) is None:
        raise TroupeError(f"{folder.path} has no checkpoint yet. Let it train longer, or `troupe resume` it.")
    if isinstance(which, str):
        if newest.read("policy")[which] is None:
            raise TroupeError(
                f"{folder.path} has no best checkpoint, because it has not been evaluated, or no evaluation kept its "
                "budget. Use --checkpoint last. To get a best one for BC, train with --env or a validation_fraction."
            )
        return newest, which
    kept: dict[int, tuple[Path, str]] = {}
    for path in saved_in(folder.checkpoints):
        try:
            steps = Checkpoint(path, only="policy").read("policy").get("steps", {})
        except DamagedError as error:
            warn(f"checkpoint {error}")
            continue
        # A `last` policy is preferred to a `best` of the same step, since its targets are saved with it.
        kept = {steps.get("best"): (path, "best")} | kept | {steps.get("last"): (path, "last")}
    if which not in kept:
        listed = "".join(f", {step}" for step in sorted(step for step in kept if step is not None))
        raise TroupeError(f"{folder.path} keeps no policy of step {which}. Choose from last, best{listed}.")
    return Checkpoint(kept[which][0], only="policy"), kept[which][1]


def newest_replay(folder: Path) -> tuple[dict[str, Any], Path] | None:
    """Return the description and the folder of the newest whole save of replay."""
    for path in reversed(saved_in(folder)):
        try:
            if (path / REPLAY).is_dir():
                return Archive(path / REPLAY).read("table"), path / REPLAY
        except DamagedError as error:
            warn(str(error))
    return None


def set_aside_newer(folder: Path, checkpoint: Checkpoint) -> None:
    """Keep damaged checkpoints from counting among the newest, once a run goes on from an older one."""
    for path in saved_in(folder):
        if int(path.name) > int(checkpoint.path.name):
            path.rename(unused_name(path, "damaged"))


def unused_name(path: Path, ending: str) -> Path:
    names = (path.with_suffix(f".{ending}-{count}" if count > 1 else f".{ending}") for count in itertools.count(1))
    return next(name for name in names if not name.exists())
