import os
from pathlib import Path

from troupe.runtime.xla.compilation_cache import trim


def test_trimming_keeps_what_was_written_or_read_last():
    for name, (read, written) in {"old": (1, 1), "read": (4, 1), "middle": (2, 2), "new": (1, 3)}.items():
        Path(name).write_bytes(bytes(10))
        os.utime(name, (read, written))
    trim(Path.cwd(), 25)
    assert sorted(os.listdir()) == [".trimmed", "new", "read"]
    trim(Path.cwd(), 5)
    assert len(os.listdir()) == 3, "a cache that was trimmed just now is not read through again"
    os.utime(".trimmed", (1, 1))
    trim(Path.cwd(), 5)
    assert os.listdir() == [".trimmed"]
