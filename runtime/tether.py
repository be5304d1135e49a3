"""Runs a command that cannot outlive its parent: `python tether.py PARENT_PID COMMAND...`.

This is a script because the alternative, `preexec_fn`, forks, and neither JAX nor gRPC survives a fork.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time

PR_SET_PDEATHSIG = 1
_FORWARDED: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGCONT)


def main(parent: int, command: list[str]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            os.execv(command[0], command)
        sys.exit(1)
    # Elsewhere this process stays. It passes signals on, ends as the command ends, and kills it if the parent dies.
    received: list[int] = []
    for number in _FORWARDED:
        signal.signal(number, lambda number, _: received.append(number))
    child = subprocess.Popen(command, close_fds=False)
    while child.poll() is None:
        while received:
            child.send_signal(received.pop(0))
        if os.getppid() != parent:
            child.kill()
        time.sleep(0.05)
    if (number := -child.returncode) > 0:
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    sys.exit(child.returncode)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
