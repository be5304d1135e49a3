"""Writes a run's checkpoints. The learner's state is written first and is usable alone. Replay follows if it can."""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from ...replay.tables import Table
from ...runtime.archives import DamagedError, listed_files, write_tree, writing
from ...runtime.errors import DiskFullError, SaveError, TroupeError, warn
from .checkpoints import REPLAY, Checkpoint, next_checkpoint, unused_name
from .folder_handle import FolderLostError
from .format_1 import CONVERTING
from .run_folder import CHECKPOINTS, NUMBER, RESERVE, RunFolder, saved_in

_SPARE_BYTES = 1_000_000
_LEFT_BY_A_KILL = re.compile(rf"\.({NUMBER})(\.partial|\.old)?|{re.escape(CONVERTING)}.*")


class Saver:
    """Saves checkpoints. It reserves room for one without replay, so that a full disk loses no update."""

    def __init__(self, run: RunFolder, keep: int) -> None:
        self._run, self._keep, self._lock = run, keep, threading.Lock()
        self.has_used_reserve = False
        leftovers = [path for path in self._folder.glob(".*") if _LEFT_BY_A_KILL.fullmatch(path.name)]
        for path in [*leftovers, *(saved / f".{REPLAY}.partial" for saved in saved_in(self._folder))]:
            shutil.rmtree(path, ignore_errors=True)

    @property
    def _folder(self) -> Path:
        return self._run.handle / CHECKPOINTS

    def reserve(self, trees: Mapping[str, Any]) -> None:
        """Reserve room for these trees, and for what they may yet gain: the best policy, and unfinished episodes."""
        size = 2 * sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(trees)) + _SPARE_BYTES
        try:
            with (self._run.handle / RESERVE).open("wb") as file:
                for start in range(0, size, _SPARE_BYTES):  # noise, which no file system can compress away
                    file.write(os.urandom(min(_SPARE_BYTES, size - start)))
        except OSError as error:
            self.close()
            raise DiskFullError(
                f"there is no room for a checkpoint in {self._run.check()}: {error.strerror}."
            ) from None

    def save(self, trees: Mapping[str, Any], table: Table | None) -> None:
        """Write a checkpoint. Raise only if `trees` could not be written. Earlier checkpoints stay whole either way."""
        with self._lock:
            path = next_checkpoint(self._folder)
            # A small table goes in with the rest, so that a kill never parts the two.
            along, after = (table, None) if table and table.saves_quickly() else (None, table)
            try:
                self._write(path, trees, along)
            except DiskFullError:
                if not (self._run.handle / RESERVE).exists():
                    raise
                self.close()
                self.has_used_reserve, after = True, table
                self._write(path, trees, None)
            if after:
                self._add_replay(after, path)
            self._remove_old()

    def close(self) -> None:
        with contextlib.suppress(FolderLostError):  # it has gone with the folder
            (self._run.handle / RESERVE).unlink(missing_ok=True)

    def _write(self, path: Path, trees: Mapping[str, Any], table: Table | None) -> None:
        with writing(path, "training") as partial:
            for name, tree in trees.items():
                write_tree(partial, name, tree)
            if table:
                self._add_replay(table, partial)
        try:
            Checkpoint(path)  # it must be readable before an older one is removed
        except DamagedError as error:
            shutil.rmtree(path)
            raise SaveError(f"a new checkpoint could not be read back: {error}") from None

    def _add_replay(self, table: Table, path: Path) -> None:
        try:
            table.save(path / REPLAY)
        except TroupeError as error:
            self._run.check()
            warn(f"this checkpoint holds the learner's state, but not replay: {self._run.readable(error)}")

    def _remove_old(self) -> None:
        saved = saved_in(self._folder)
        # Format 1 has replay inside `training`.
        newest_replay = [path for path in saved if (path / REPLAY).is_dir() or (path / "training").is_dir()][-1:]
        for path in saved[: -self._keep]:
            if path not in newest_replay:
                _keep_users_files(path)
                shutil.rmtree(path.rename(path.with_name(f".{path.name}")))  # so that a kill leaves no half of it


def _keep_users_files(checkpoint: Path) -> None:
    """Move the files that the checkpoint's indexes do not list to a folder beside it."""
    own = listed_files(checkpoint) | listed_files(checkpoint / REPLAY)
    kept = unused_name(checkpoint, "kept")
    for path in [each for each in checkpoint.rglob("*") if each not in own and (each.is_symlink() or each.is_file())]:
        (destination := kept / path.relative_to(checkpoint)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(destination)
