"""How the supervisor restarts a role, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from troupe.cluster.coordinator import Member
from troupe.cluster.supervisor import Supervisor
from troupe.configs import RunConfig


class Cluster:
    """One actor. `jobs` holds each of its processes so far."""

    def __init__(self):
        self.time, self.jobs, self.latest = 0.0, [], {}
        coordinator = SimpleNamespace(clock=SimpleNamespace(now=lambda: self.time), latest=self.latest)
        self.supervisor = Supervisor(self.start, ["0"], RunConfig(max_restarts=2, timeout=20), coordinator)

    def start(self, slot):
        job = SimpleNamespace(end=None, death=lambda: job.end, close=lambda: setattr(job, "end", "was closed"))
        self.jobs.append(job)
        return job

    def report_after(self, working, hanging=0.0):
        self.time += working + hanging
        self.latest["0"] = Member("0", 1, 0, 0, {}, False, False, heard_at=self.time, worked_at=self.time - hanging)

    def fail_after(self, working, hanging=0.0):
        self.report_after(working, hanging)
        self.supervisor.note_error("0", "the simulator exploded")
        self.jobs[-1].end = "exited with code 1"
        self.supervisor.check()

    def check_after(self, seconds):
        self.time += seconds
        self.supervisor.check()
        return self.supervisor.restarts


def test_rare_faults_never_add_up_but_those_with_no_work_between_do(refused):
    cluster = Cluster()
    for _ in range(10):
        cluster.fail_after(working=3600)
    cluster.fail_after(working=5, hanging=3600)
    with refused("2 restarts in a row", "exploded"):
        cluster.fail_after(working=5)
    assert cluster.supervisor.restarts == 11


@pytest.mark.parametrize(("has_reported", "limit"), [(True, 20), (False, 600)])
def test_a_silent_role_is_ended_and_replaced(has_reported, limit):
    cluster = Cluster()
    if has_reported:
        cluster.report_after(working=5)
    assert [cluster.check_after(seconds) for seconds in (limit - 1, 2, 30)] == [0, 1, 1]
    assert [job.end for job in cluster.jobs] == ["was closed", None]


def test_an_error_that_arrives_just_after_a_roles_end_is_the_one_shown(capsys):
    cluster = Cluster()
    cluster.jobs[0].end = "exited with code 1"
    assert cluster.check_after(5) == 0
    cluster.supervisor.note_error("0", "the simulator exploded")
    assert cluster.check_after(0.1) == 1
    assert "restarting actor 0 with a new seed: the simulator exploded" in capsys.readouterr().err


def test_a_role_that_ended_while_a_server_was_away_is_not_to_blame():
    cluster = Cluster()
    cluster.jobs[0].end = "exited with code 0"
    cluster.supervisor.excuse_all()
    assert (cluster.check_after(5), len(cluster.jobs)) == (0, 2)
