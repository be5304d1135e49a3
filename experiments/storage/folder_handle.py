"""Locks a folder for one process, and keeps that process writing to it even if it is renamed."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from ...runtime.errors import FolderBusyError, TroupeError
from ...runtime.files import PathLike

LOCK = ".lock"
_PATH_BYTES = 1024


class FolderLostError(TroupeError):
    """The folder that a process has locked is gone, so it has nowhere to write."""


class Folder:
    """Inside `locked` or `followed`, the folder is known by its inode and not by its name. Write under `handle`."""

    def __init__(self, path: PathLike) -> None:
        self._path = Path(path)
        self._descriptors: tuple[int, int] | None = None  # of the folder and its lock file, while it is followed
        self._link: Path | None = None  # in Linux's /proc

    @property
    def path(self) -> Path:
        """The folder's present name, or its last one if it is gone."""
        if self._descriptors and not _is_same(self._path, folder := self._descriptors[0]):
            moved = self._link.readlink() if self._link else _path_on_macos(folder)
            if moved and _is_same(moved, folder):
                self._path = moved
        return self._path

    @property
    def handle(self) -> Path:
        """A path that is valid on this host. On Linux it leads to this folder even if that moves in mid-write."""
        path = self._link or self.path
        if self._descriptors and not _is_same(path / LOCK, self._descriptors[1]):
            raise FolderLostError(
                f"the folder {self.path}, or the file {LOCK} in it, was deleted while in use, so "
                "nothing more can be saved. If it was moved to another disk, go on from the copy there."
            )
        return path

    def check(self) -> Path:
        """Return `path`, or raise `FolderLostError` if the folder that was locked is gone."""
        _ = self.handle
        return self.path

    def readable(self, message: object) -> str:
        """Return the message with the folder's name in place of its handle."""
        return str(message).replace(f"{self._link}/", f"{self.path}/") if self._link else str(message)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            lock = filelock.FileLock(self.path / LOCK, timeout=0).acquire()
        except filelock.Timeout:
            raise FolderBusyError(f"another process is writing to {self.path}. Stop it first.") from None
        with lock, self.followed():
            yield

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        """Follow the folder without locking it, as a process must whose parent holds the lock."""
        if self._descriptors:
            yield
            return
        with contextlib.ExitStack() as closing:
            # While these are open, no other file can get their inodes.
            closing.callback(os.close, folder := os.open(self._path, os.O_RDONLY | os.O_DIRECTORY))
            closing.callback(os.close, lock := os.open(LOCK, os.O_RDONLY, dir_fd=folder))
            closing.callback(self._stop_following)
            link = Path(os.path.realpath("/proc/self"), "fd", str(folder))
            self._descriptors, self._link = (folder, lock), link if _is_same(link, folder) else None
            try:
                yield
            except TroupeError as error:
                error.args = (self.readable(error),)
                raise
            except OSError as error:
                self.check()  # the folder's loss says more than the call that failed on it
                error.filename = self.readable(error.filename) if isinstance(error.filename, str) else error.filename
                raise

    def _stop_following(self) -> None:
        self._path, self._descriptors, self._link = self.path, None, None


def _path_on_macos(descriptor: int) -> Path | None:
    request = getattr(fcntl, "F_GETPATH", None)
    return request and Path(os.fsdecode(fcntl.fcntl(descriptor, request, bytes(_PATH_BYTES)).rstrip(b"\0")))


def _is_same(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
