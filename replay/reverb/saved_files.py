"""Check what a server has saved. Reverb ignores an error on closing a file, which is when the last block is written."""

import zlib
from pathlib import Path

_BYTES_PER_READ = 65_536


def damage_in(checkpoint: Path) -> str | None:
    """In words, if any."""
    cut = [path.name for path in sorted(checkpoint.glob("*.tfrecord")) if not _is_whole(path)]
    return f"{cut[0]} is cut short, as on a full disk" if cut else None


def _is_whole(path: Path) -> bool:
    stream = zlib.decompressobj()
    with path.open("rb") as file:
        while block := file.read(_BYTES_PER_READ):
            stream.decompress(block)
    return stream.eof
