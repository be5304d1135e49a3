from concurrent.futures import ThreadPoolExecutor

from troupe.experiments.lockstep import Lockstep


def test_a_run_that_is_behind_catches_up_and_one_that_leaves_holds_up_nobody():
    lockstep, served = Lockstep(3), []

    def serve(requests):
        served.append(sorted(requests))
        return requests

    def run(name, places):
        answers = [lockstep.meet((place,), name, serve) for place in places]
        lockstep.leave()
        return set(answers)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, "abc", [range(4), range(2, 4), range(1, 3)])) == [{"a"}, {"b"}, {"c"}]
    assert served == [["a"], ["a", "c"], ["a", "b", "c"], ["a", "b"]]
