"""Kill a process's descendants once it has died: `python reaper.py PID`.

For children that a library starts, which Troupe cannot tether. Its standard input is a pipe from that process.
"""

import contextlib
import os
import select
import sys

import psutil


def main(parent: psutil.Process) -> None:
    descendants: set[psutil.Process] = set()
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        with contextlib.suppress(psutil.Error):
            descendants = {each for each in descendants if each.is_running()} | set(parent.children(recursive=True))
    for each in descendants:
        if each.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                each.kill()


if __name__ == "__main__":
    main(psutil.Process(int(sys.argv[1])))
