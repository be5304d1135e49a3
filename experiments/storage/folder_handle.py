"""Keep hold of a folder itself, and not of its name, which it may lose to another while a run goes on."""

import os
from pathlib import Path

from ...runtime.errors import TroupeError

_PATH_BYTES = 1024


class FolderLostError(TroupeError):
    """The folder that a process has locked is gone, so it has nowhere to write."""


class FolderHandle:
    """An open folder, and the lock file that is in it now. While they are open, nothing else gets their inodes."""

    def __init__(self, path: Path, lock_name: str) -> None:
        self._path, self._lock_name = path, lock_name
        self._folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            self._lock = os.open(lock_name, os.O_RDONLY, dir_fd=self._folder)
        except OSError:
            os.close(self._folder)
            raise
        link = Path(os.path.realpath("/proc/self"), "fd", str(self._folder))
        self._link = link if _is_same(link, self._folder) else None

    def location(self) -> Path:
        """The folder's present name, or its last if it is gone."""
        if not _is_same(self._path, self._folder) and _is_same(moved := self._ask_the_system(), self._folder):
            self._path = moved
        return self._path

    def handle(self) -> Path:
        """A path to write under. On Linux it leads to this folder or nowhere, even if that moves in mid-write."""
        path = self._link or self.location()
        if not _is_same(path / self._lock_name, self._lock):
            raise FolderLostError(
                f"the folder {self.location()}, or the file {self._lock_name} in it, was deleted while in use, so "
                "nothing more can be saved. If it was moved to another disk, go on from the copy there."
            )
        return path

    def readable(self, message: str) -> str:
        """`message`, with the folder's name in place of its handle."""
        return message.replace(f"{self._link}/", f"{self.location()}/") if self._link else message

    def close(self) -> None:
        os.close(self._lock)
        os.close(self._folder)

    def _ask_the_system(self) -> Path:
        if self._link:
            return self._link.readlink()
        import fcntl

        if request := getattr(fcntl, "F_GETPATH", None):  # macOS
            return Path(os.fsdecode(fcntl.fcntl(self._folder, request, bytes(_PATH_BYTES)).rstrip(b"\0")))
        return self._path


def _is_same(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
