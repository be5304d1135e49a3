"""The checkpoints that `troupe replay` keeps in its --out.

When Reverb saves, it deletes the checkpoint before, even if the new one is cut short. So it works in a folder of its
own, and a checkpoint replaces the kept one only once it is known to be whole.
"""

import shutil
from pathlib import Path

from ..replay.reverb.hosts import link_or_copy
from ..replay.reverb.saved_files import damage_in
from ..runtime.files import sync


class HostedCheckpoints:
    """Of one shard of one run."""

    def __init__(self, out: Path, id: str, shard: int, shards: int) -> None:
        self.kept = out.absolute() / (f"replay-{id}" + (f"-{shard}-of-{shards}" if shards > 1 else ""))
        self.working = self.kept.with_name(f".{self.kept.name}")

    def newest(self) -> Path | None:
        return max((done.parent for done in self.kept.glob("*/DONE")), default=None)

    def prepare(self, restores: bool) -> None:
        """For a server to start in `working`: empty, or from the kept checkpoint."""
        self.close()
        if restores and (newest := self.newest()):
            # Reverb keeps the entry whose name sorts last, which must be the next one that it saves.
            shutil.copytree(newest, self.working / "0", copy_function=link_or_copy)

    def keep(self, name: object) -> str | None:
        """Keep what the server has just saved under this name, or say how it is damaged."""
        saved = next((entry for entry in self.working.glob("*") if entry.name == name), None)
        if saved is None:
            return "its checkpoint has gone"
        if damage := damage_in(saved):
            return damage
        try:
            for path in [*saved.iterdir(), saved]:
                sync(path)
            self.kept.mkdir(exist_ok=True)
            older = list(self.kept.iterdir())
            saved.rename(self.kept / saved.name)
            sync(self.kept)
        except OSError as error:
            return error.strerror
        for entry in older:
            shutil.rmtree(entry, ignore_errors=True)
        return None

    def tidy(self) -> None:
        """Remove what a failed save has left."""
        for entry in self.working.glob("*"):
            shutil.rmtree(entry, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self.working, ignore_errors=True)
