"""Whom the coordinator blames, and when."""

import pytest

from tests.coordination.table import Table
from zeroshard._engine.schedule import Ask, reports
from zeroshard._engine.schedule.health import PROBE_SECS
from zeroshard._engine.schedule.protocol import Down


def test_a_late_rank_is_probed_then_warned_of_once_and_then_a_failure():
    table = Table(2)
    table.ask(0, Ask.MEET, doing="in step()", timeout=200)
    table.wait(1)
    assert table.told("probe") == [([1], True)]
    table.seen(1)
    table.wait(60)
    table.wait(100)
    lines = "  rank 10: in step()\n  rank 11: in its own code, at train.py:7"
    assert (table.told("warn"), table.failure) == ([([0], f"Waited 61 s for rank 11.\n{lines}")], None)
    table.tell(0, overdue=["in step()", 201, 1.5])
    table.seen(0)
    table.seen(1)
    assert table.failure == f"Waited 201 s for rank 11.\n{lines}\n{reports.LATE}"


@pytest.mark.parametrize(("answering", "blamed"), [([0, 1, 2], "Rank 13"), ([0, 1], "Rank 12"), ([0, 2, 3], "Rank 11")])
def test_a_silent_rank_is_named_but_not_those_that_it_relays_for(answering, blamed):
    table = Table(4, parents=[0, 0, 0, 2])
    table.tell(0, overdue=["a gather", 600, 1.5])
    for rank in answering:
        table.seen(rank, waiting="a gather")
    assert table.failure is None
    table.wait(2)
    assert table.failure.startswith(f"{blamed} has not answered")


def test_in_a_granted_pass_the_rank_that_has_launched_the_least_is_named():
    table = Table(3)
    table.tell(0, overdue=["a gather", 600, 1.5])
    for rank in range(3):
        table.seen(rank, launches=4 if rank == 2 else 5, waiting="" if rank else "a gather")
    assert table.failure.startswith("Waited 600 s for rank 12.")


def test_a_suspicion_comes_to_nothing_once_all_ranks_have_launched_the_same():
    table = Table(2)
    table.tell(0, overdue=["", 600, 300])
    table.seen(0, launches=5)
    table.seen(1, launches=4)
    table.wait(299)
    table.seen(1, launches=5)
    table.wait(999)
    assert (table.told("well"), table.failure) == ([([0, 1], True)], None)


def test_a_rank_that_failed_in_a_meeting_is_blamed_rather_than_those_that_wait_for_its_transfer():
    table = Table(2)
    table.ask(1, Ask.MEET, doing="failed in step() with ValueError", timeout=5, failed=True)
    table.wait(5)
    table.tell(1, overdue=["failed in step() with ValueError", 5, 1.5])
    assert table.failure.startswith("Rank 11 failed in step() with ValueError")
    assert not table.told("warn")


def test_a_rank_that_stays_in_a_collective_that_others_cannot_reach_is_a_deadlock():
    table = Table(2)
    table.ask(0, Ask.MEET)
    table.seen(1, collectives=1)
    table.wait(30)
    assert table.failure is None
    table.seen(1, collectives=1, blocked=True)
    table.wait(6)
    assert table.failure.startswith("Deadlock: rank 11")


def test_an_ended_rank_is_named_if_others_wait_for_it_in_a_collective():
    table = Table(2)
    table.ask(0, Ask.END, [])
    table.seen(1)
    table.wait(3600)
    table.seen(1, collectives=1, blocked=True)
    table.wait(4)
    assert table.failure is None
    table.wait(2)
    assert table.failure.startswith("Deadlock: rank 10 will not come") and "train.py:7" in table.failure
    assert table.told("missed") == [([0], True)]


@pytest.mark.parametrize("ask", [Ask.MEET, Ask.REDUCE])
@pytest.mark.parametrize("on_device", [False, True])
def test_a_collective_that_a_device_has_only_enqueued_is_a_deadlock_once_another_rank_is_at_a_meeting(on_device, ask):
    table = Table(2, on_device=on_device)
    table.ask(0, Ask.MEET)
    assert bool(table.ask(1, ask, collectives=1)) != on_device  # on the host it may be a send, which needs no equal
    assert not on_device or table.failure.startswith("Deadlock: rank 11")


def test_a_rank_whose_program_is_over_is_named_though_its_process_lives():
    table = Table(2)
    table.ask(0, Ask.MEET)
    table.seen(1, finished=True)
    table.wait(6)
    assert table.failure.startswith("Rank 11 has left its program")


def test_a_rank_whose_program_is_over_is_named_only_once_another_needs_it():
    table = Table(2)
    table.seen(1, finished=True)
    table.wait(3600)
    assert table.failure is None and table.told("probe")
    table.seen(0, collectives=1, blocked=True)
    table.wait(6)
    assert table.failure.startswith("Rank 11 has left its program")


def test_only_the_first_lost_rank_is_reported():
    table = Table(2)
    table.ask(0, Ask.MEET, doing="in step()")
    table.tell(1, failed="died.")
    table.tell(0, failed="died.")
    assert table.told("fail", Down.LAST) == [([0, 1], "Rank 11 died.\n  rank 10: in step()")]


def test_a_report_on_a_thousand_ranks_is_short_and_starts_with_the_odd_one():
    activities = dict.fromkeys(range(1000), "in step()") | {rank: f"at line {rank}" for rank in range(500, 530)}
    lines = reports.report("Headline.", activities, "Remedy.").splitlines()
    assert len(lines) == 9
    assert (lines[1], lines[-2]) == ("  rank 500: at line 500", "  ranks 0-499, 530-999: in step()")


def test_absent_ranks_are_probed_only_once_the_others_have_stopped_coming():
    table = Table(8)
    for rank in range(6):
        table.ask(rank, Ask.MEET, ["step"])
        table.wait(0.8 * PROBE_SECS)
    assert not table.told("probe")
    table.wait(0.3 * PROBE_SECS)
    assert table.told("probe") == [([6, 7], True)]
