"""Run a command that cannot outlive its parent: `python tether.py PARENT_PID COMMAND...`.

A script of its own, because the alternative, `preexec_fn`, forks, and neither JAX nor gRPC survives that.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time

PR_SET_PDEATHSIG = 1


def main(parent: int, command: list[str]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            os.execv(command[0], command)
        sys.exit(1)
    child = subprocess.Popen(command, close_fds=False)
    while child.poll() is None:
        if os.getppid() != parent:
            child.kill()
        time.sleep(0.2)
    sys.exit(child.returncode)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
