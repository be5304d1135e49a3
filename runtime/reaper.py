"""Kills a process's descendants once it has died: `python reaper.py PID`, with a pipe from that process as its input.

This is for the children that a library starts, which Troupe cannot start through `tether.py`.
"""

import contextlib
import os
import select
import sys

import psutil

if __name__ == "__main__":
    parent, descendants = psutil.Process(int(sys.argv[1])), set[psutil.Process]()
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        with contextlib.suppress(psutil.Error):
            descendants = {each for each in descendants if each.is_running()} | set(parent.children(recursive=True))
    for each in descendants:
        if each.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                each.kill()
