"""Restarts count only in a row."""

from types import SimpleNamespace

from troupe.cluster.coordinator import Member
from troupe.cluster.supervisor import Supervisor
from troupe.configs import RunConfig


class Cluster:
    """One actor, on a clock that the test moves."""

    def __init__(self):
        self.time, self.members, self.ended = 0.0, [], []
        coordinator = SimpleNamespace(clock=SimpleNamespace(now=lambda: self.time), in_slot=lambda _: self.members)
        launcher = SimpleNamespace(failures=lambda: [self.ended.pop()] if self.ended else [])
        self.supervisor = Supervisor(launcher, ["0"], RunConfig(max_restarts=2), coordinator)

    def fail_after(self, working, hanging=0.0):
        self.time += working + hanging
        self.members = [Member("0", 1, 0, 0, {}, False, False, heard_at=self.time, worked_at=self.time - hanging)]
        self.supervisor.note_error("0", "the simulator exploded")
        self.ended.append(("0", "exited with code 1", True))
        self.supervisor.check()


def test_rare_faults_never_add_up_but_those_with_no_work_between_do(refused):
    cluster = Cluster()
    for _ in range(10):
        cluster.fail_after(working=3600)
    cluster.fail_after(working=5, hanging=3600)
    with refused("2 restarts in a row", "exploded"):
        cluster.fail_after(working=5)
    assert cluster.supervisor.restarts == 11
