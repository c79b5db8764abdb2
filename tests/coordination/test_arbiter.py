"""The arbiter's rules, with no processes and no clock."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from zeroshard._coordination import reports
from zeroshard._coordination.arbiter import Arbiter
from zeroshard._coordination.protocol import Ask, Sighting, Verdict, Want


class Table:
    """An arbiter, and all that it has said. Users know its ranks as 10, 11 and so on."""

    def __init__(self, size):
        self.now = 0.0
        self.sent = []
        self.asked = [0] * size
        self.arbiter = Arbiter([10 + rank for rank in range(size)], self._send)

    def _send(self, ranks, thread, message):
        self.sent.append((list(ranks), thread, message))

    def want(self, rank, ask, key=(0, 1), collectives=0, **fields):
        self.asked[rank] += 1
        doing = fields.pop("doing", f"{ask} {list(key)}")
        self.arbiter.want(rank, Want(ask, list(key), doing, counts={"world": collectives}, **fields), self.now)
        return self.wait(0)

    def seen(self, rank, collectives, in_collective=True, asked=None, abandoned=0):
        asked = self.asked[rank] if asked is None else asked
        self.arbiter.seen(
            rank, Sighting({"world": collectives}, abandoned, asked, "train.py:7", in_collective), self.now
        )
        return self.wait(0)

    def wait(self, seconds):
        """Returns the verdicts that are given then."""
        self.now += seconds
        start = len(self.sent)
        self.arbiter.decide(self.now)
        return [Verdict(**message["verdict"]) for _, _, message in self.sent[start:] if "verdict" in message]

    def told(self, kind, thread="service"):
        return [(ranks, message[kind]) for ranks, to, message in self.sent if to == thread and kind in message]

    @property
    def failure(self):
        return next((text for _, text in self.told("fail")), None)


def test_equal_wants_are_one_transfer_for_all():
    table = Table(2)
    assert table.want(0, Ask.GATHER, patience=1) == []
    assert table.want(1, Ask.GATHER, patience=1) == [Verdict(Ask.GATHER, [0, 1])]


def test_a_parked_rank_is_told_to_join_a_transfer_that_it_did_not_ask_for():
    table = Table(2)
    table.want(0, Ask.MEET, ["step"])
    assert table.want(1, Ask.GATHER) == [Verdict(Ask.GATHER, [0, 1], ranks=[1])]
    assert table.told("verdict", "main")[0][0] == [0, 1]


def test_gathers_go_before_reductions_and_later_units_before_earlier_ones():
    table = Table(3)
    table.want(0, Ask.REDUCE, [0, 1])
    table.want(1, Ask.REDUCE, [0, 5])
    assert [verdict.ask for verdict in table.want(2, Ask.GATHER)] == [Ask.GATHER]
    assert table.want(2, Ask.REDUCE, [0, 1]) == [Verdict(Ask.REDUCE, [0, 5], ranks=[1])]
    assert table.want(1, Ask.REDUCE, [0, 1]) == [Verdict(Ask.REDUCE, [0, 1])]


def test_a_gather_waits_for_an_absent_rank_once_and_then_takes_the_side_path():
    table = Table(2)
    assert table.want(0, Ask.GATHER, patience=1) == table.wait(0.9) == []
    assert table.wait(0.2) == [Verdict(Ask.GATHER, [0, 1], ranks=[0], side=1)]
    assert table.told("serve")[0][0] == [0, 1]
    assert table.want(0, Ask.GATHER, patience=1)[0].side == 2


def test_a_gather_does_not_wait_for_a_rank_that_is_ahead_or_has_ended():
    table = Table(2)
    table.want(0, Ask.GATHER, patience=9)
    assert table.seen(1, collectives=1)[0].side
    table.want(1, Ask.END, [])
    assert table.want(0, Ask.GATHER, patience=9)[0].side


def test_no_timer_decides_a_reduction():
    table = Table(2)
    assert table.want(0, Ask.REDUCE) == table.seen(1, collectives=0) == table.wait(599) == []


def test_a_reduction_goes_on_without_a_rank_that_is_ahead_but_launches_nothing():
    table = Table(2)
    table.want(0, Ask.REDUCE)
    assert table.seen(1, collectives=1) == [Verdict(Ask.REDUCE, [0, 1], ranks=[0], side=1)]


def test_a_rank_that_is_ahead_is_left_out_of_a_reduction_even_if_it_has_come():
    table = Table(2)
    table.want(1, Ask.REDUCE, collectives=1)
    assert table.want(0, Ask.REDUCE) == [Verdict(Ask.REDUCE, [0, 1], ranks=[0], side=1)]


def test_a_probes_answer_from_before_the_ranks_last_want_is_ignored():
    table = Table(2)
    table.want(1, Ask.FETCH)
    table.want(0, Ask.REDUCE)
    assert table.seen(1, collectives=1, asked=0) == []


def test_a_reduction_of_a_pass_that_another_rank_has_abandoned_is_void():
    table = Table(2)
    table.want(0, Ask.REDUCE, abandoned=1)
    assert table.want(1, Ask.REDUCE) == [Verdict(Ask.REDUCE, [0, 1], ranks=[1], void=True)]


def test_a_reduction_is_void_too_if_the_rank_that_abandoned_the_pass_waits_in_a_collective():
    table = Table(2)
    table.want(0, Ask.REDUCE)
    assert table.seen(1, collectives=1, abandoned=1) == [Verdict(Ask.REDUCE, [0, 1], ranks=[0], void=True)]


def test_a_meeting_carries_each_distinct_note_once():
    table = Table(3)
    table.want(0, Ask.MEET, note="a")
    table.want(1, Ask.MEET, note="b")
    (verdict,) = table.want(2, Ask.MEET, note="a")
    assert (verdict.notes, verdict.authors) == (["a", "b"], [0, 1, 0])


def test_different_meetings_are_refused_and_the_ranks_can_meet_again():
    table = Table(2)
    table.want(0, Ask.MEET, ["save"], doing="in save()")
    (verdict,) = table.want(1, Ask.MEET, ["step"], doing="in step()")
    assert "rank 10: in save()\n  rank 11: in step()" in verdict.error
    table.want(0, Ask.MEET)
    assert table.want(1, Ask.MEET)[0].error is None


def test_a_meeting_is_refused_once_a_rank_has_ended_and_all_leave_when_all_have():
    table = Table(2)
    table.want(0, Ask.END, [])
    assert "rank 10 will not come" in table.want(1, Ask.MEET)[0].error
    assert not table.arbiter.over
    table.want(1, Ask.END, [])
    assert table.told("bye", "main") == [([1, 0], True)]


def test_promised_wants_are_confirmed_in_order_until_they_differ():
    table = Table(2)
    for unit in (1, 2):
        table.want(0, Ask.REDUCE, [0, unit], promised=True)
    assert table.want(1, Ask.REDUCE, [0, 1], promised=True) == [Verdict(Ask.REDUCE, [0, 1])]
    table.want(1, Ask.REDUCE, [0, 3], promised=True)
    assert reports.BROKEN_PROMISE in table.failure


def test_a_late_rank_is_probed_then_warned_of_once_and_then_a_failure():
    table = Table(2)
    table.want(0, Ask.MEET, doing="in step()", timeout=200)
    table.wait(1)
    assert table.told("probe") == [([1], True)]
    table.seen(1, collectives=0, in_collective=False)
    table.wait(60)
    table.wait(100)
    lines = "  rank 10: in step()\n  rank 11: in its own code, at train.py:7"
    assert (table.told("warn"), table.failure) == ([([0], f"Waited 61 s for rank 11.\n{lines}")], None)
    table.wait(40)
    assert table.failure == f"Waited 201 s for rank 11.\n{lines}\n{reports.LATE}"


def test_a_rank_that_failed_in_a_meeting_is_blamed_rather_than_those_that_wait_for_its_transfer():
    table = Table(2)
    table.want(1, Ask.MEET, doing="failed in step() with ValueError", timeout=5, failed=True)
    table.wait(4)
    table.wait(2)
    assert table.failure.startswith("Rank 11 failed in step() with ValueError")
    assert not table.told("warn")


def test_a_rank_that_stays_in_a_collective_that_others_cannot_reach_is_a_deadlock():
    table = Table(2)
    table.want(0, Ask.MEET)
    table.seen(1, collectives=1, in_collective=False)
    table.wait(30)
    assert table.failure is None
    table.seen(1, collectives=1)
    table.wait(6)
    assert table.failure.startswith("Deadlock: rank 11")


def test_a_collective_that_an_ended_rank_will_never_join_is_a_deadlock():
    table = Table(2)
    table.want(0, Ask.END, [])
    assert table.told("probe") == [([1], True)]
    table.seen(1, collectives=0, in_collective=False)
    table.wait(3600)
    table.seen(1, collectives=1)
    table.wait(4)
    assert table.failure is None
    table.wait(2)
    assert table.failure.startswith("Deadlock: rank 11")
    assert "train.py:7" in table.failure


def test_a_collective_that_nccl_has_only_enqueued_is_a_deadlock_once_another_rank_is_at_a_meeting():
    for backend, ask in itertools.product(("nccl", "gloo"), (Ask.MEET, Ask.REDUCE)):
        table = Table(2)
        table.arbiter.want(0, Want(Ask.MEET, [0, 1], "in step()", counts={f"0/{backend}": 0}), 0)
        table.arbiter.want(1, Want(ask, [0, 1], "further on", counts={f"0/{backend}": 1}), 0)
        assert bool(table.wait(0)) == (backend == "gloo")  # it counts sends too, which need not be equal
        assert backend == "gloo" or table.failure.startswith("Deadlock: rank 11")


def test_ranks_that_arrive_in_step_wait_for_the_last_and_any_other_want_is_looked_at_soon():
    table = Table(3)
    for rank, key, urgent in [(0, [0, 1], False), (1, [0, 2], True)]:
        table.arbiter.want(rank, Want(Ask.REDUCE, key, ""), 0)
        assert table.arbiter.urgent == urgent
        assert table.arbiter.next_look(0) < 0.1
    assert Table(2).arbiter.next_look(0) == float("inf")


def test_gradients_count_as_cleared_when_all_ranks_have_reported_the_same_turn():
    table = Table(2)
    for rank, turn in [(0, 1), (0, 2), (1, 1)]:
        table.arbiter.cleared(rank, 7, turn)
    assert not table.told("cleared")
    table.arbiter.cleared(1, 7, 2)
    assert table.told("cleared") == [([0, 1], [7, 2])]


def test_a_lost_rank_is_reported_once_to_both_threads_of_every_rank():
    table = Table(2)
    table.want(0, Ask.MEET, doing="in step()")
    table.arbiter.lost(1, "died.")
    table.arbiter.lost(0, "died.")
    assert table.told("fail") == [([0, 1], "Rank 11 died.\n  rank 10: in step()")]
    assert len(table.told("fail", "main")) == 1


def test_a_model_is_released_when_the_last_rank_has_dropped_it():
    table = Table(2)
    table.arbiter.dropped(0, 7)
    assert not table.told("release")
    table.arbiter.dropped(1, 7)
    assert table.told("release") == [([0, 1], 7)]


def test_a_report_on_a_thousand_ranks_is_short_and_starts_with_the_odd_one():
    activities = dict.fromkeys(range(1000), "in step()") | {rank: f"at line {rank}" for rank in range(500, 530)}
    lines = reports.report("Headline.", activities, "Remedy.").splitlines()
    assert len(lines) == 9
    assert (lines[1], lines[-2]) == ("  rank 500: at line 500", "  ranks 0-499, 530-999: in step()")


def reductions(scripts, blocking, rng):
    """Play each rank's wants and collectives at a random pace. Returns the verdicts on reductions."""
    table, size = Table(len(scripts)), len(scripts)
    scripts = [[*script, (Ask.MEET, 0)] for script in scripts]
    issued, parked, decided = [0] * size, set(), []
    while parked or any(scripts):
        rank = rng.randrange(size)
        blocked = blocking and issued[rank] > min(issued)
        if rank in parked:
            verdicts = table.wait(rng.choice([0.001, 0.1]))
        elif blocked or not scripts[rank] or rng.random() < 0.3:
            verdicts = table.seen(rank, issued[rank], in_collective=False)
        elif (action := scripts[rank].pop(0)) == "collective":
            issued[rank] += 1
            continue
        else:
            parked.add(rank)
            verdicts = table.want(rank, action[0], [0, action[1]], issued[rank], patience=0.05)
        assert table.failure is None
        for verdict in verdicts:
            assert verdict.side or (len(parked) == size and len(set(issued)) == 1), "a launch out of turn"
            parked -= {other for other in range(size) if verdict.answers(other)}
            decided += [(verdict.key, verdict.ranks, bool(verdict.side))] * (verdict.ask == Ask.REDUCE)
    return decided


@st.composite
def programs(draw):
    stretch = st.lists(st.tuples(st.sampled_from([Ask.GATHER, Ask.REDUCE]), st.integers(0, 2)), max_size=4)
    collectives, size = draw(st.integers(0, 2)), draw(st.integers(2, 4))
    return [
        [action for _ in range(collectives) for action in [*draw(stretch), "collective"]] + draw(stretch)
        for _ in range(size)
    ]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(programs(), st.booleans(), st.randoms(use_true_random=True))
def test_timing_never_changes_a_reduction_and_no_launch_is_out_of_turn(scripts, blocking, rng):
    assert reductions(scripts, blocking, rng) == reductions(scripts, blocking, rng)


def test_once_the_process_group_is_destroyed_gathers_take_the_side_path():
    table = Table(2)
    table.want(0, Ask.GATHER, patience=1)
    (verdict,) = table.want(1, Ask.GATHER, aside=True)
    assert verdict.side
    assert verdict.ranks is None
