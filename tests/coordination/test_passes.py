"""Recording passes, and what a grant binds a rank to."""

from hypothesis import given, settings
from hypothesis import strategies as st

from zeroshard._engine.schedule.passes import Break, Grant, Recorder

A, B, C = (((0, name), False) for name in "abc")
SUM = (0, "sum"), True
MARK, CUT = Break.MARK, Break.CUT


def play(recorder, *entries, kind="train", whole=True, meet=True, typical=True):
    """Returns the run that the pass's first request could offer."""
    recorder.begin(kind)
    recorder.add(entries[0])
    run = recorder.expected()
    for entry in entries[1:]:
        recorder.add(entry)
    recorder.current.typical = typical
    recorder.end(whole=whole)
    if meet:
        recorder.met()
    return run


def offered(*entries):
    play(recorder := Recorder(), *entries)
    return play(recorder, *entries)


def test_a_pass_offers_what_followed_in_the_last_pass_of_its_kind():
    recorder = Recorder()
    assert play(recorder, A, B, C) is None
    assert play(recorder, A, C, kind="evaluate") is None
    assert play(recorder, A, B, C).entries == [B, C]


def test_only_equal_runs_have_equal_digests_and_an_empty_one_has_none():
    assert offered(A, B, C).digest == offered(A, B, C).digest != offered(A, C, B).digest
    assert offered(A).digest == ""


def test_a_record_that_has_changed_must_come_true_before_it_is_offered():
    play(recorder := Recorder(), A, B)
    assert [play(recorder, A, C).entries for _ in range(3)] == [[B], [], [C]]


def test_one_odd_pass_shortens_only_the_next_offer():
    recorder = Recorder()
    runs = [play(recorder, A, each, C) for each in (B, B, C, B, B)]
    assert [run.entries for run in runs[3:]] == [[], [B, C]]


def test_an_untypical_pass_is_never_offered_and_shortens_the_next_offer():
    play(recorder := Recorder(), A, C, typical=False)
    assert play(recorder, A, B, C) is None
    play(recorder, A, B, typical=False)
    assert play(recorder, A, B).entries == [B]


def rounds(recorder, entries):
    """Of a pass on ranks that are all alike. Each grant must come true."""
    recorder.begin("train")
    count, granted = 0, []
    for entry in entries:
        recorder.add(entry)
        if granted:
            assert granted.pop(0) == entry
        else:
            count, granted = count + 1, run.entries if (run := recorder.expected()) else []
    recorder.end(whole=True)
    recorder.met()
    assert not granted
    return count


def test_a_longer_pass_after_several_short_ones_costs_one_round_more():
    recorder, critic, generator = Recorder(), (A, B), (A, B, C, B, C, B)
    for entries in [*[critic] * 5, generator] * 3:
        play(recorder, *entries)
    assert [rounds(recorder, entries) for entries in [*[critic] * 5, generator]] == [1] * 5 + [2]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.sampled_from([A, B, C]), max_size=12).map(tuple), min_size=1, max_size=8, unique=True))
def test_passes_that_take_turns_cost_a_round_more_only_where_they_part(endings):
    recorder, passes = Recorder(), [(A, B, C, *ending) for ending in endings]
    for entries in passes * 2:
        play(recorder, *entries)
    assert all(rounds(recorder, entries) <= len(passes) for entries in passes)


def test_a_pass_that_leaves_its_record_offers_nothing_more():
    play(recorder := Recorder(), A, B, C, B)
    recorder.begin("train")
    for entry in (A, C, C):
        recorder.add(entry)
    assert recorder.expected() is None


def test_a_pass_that_fails_leaves_the_record_as_it_was():
    play(recorder := Recorder(), A, B, C)
    play(recorder, A, B, whole=False)
    assert play(recorder, A, B, C).entries == [B, C]


def test_the_first_passes_after_a_meeting_have_records_of_their_own():
    recorder = Recorder()
    for _ in range(2):
        runs = [play(recorder, A, B, meet=False), play(recorder, A, C)]
    assert [run.entries for run in runs] == [[B], [C]]


def test_a_run_reaches_across_marks_but_not_across_a_cut_or_from_a_timed_request_to_a_sum():
    assert offered(A, MARK, B, MARK).entries == [MARK, B]
    assert offered(A, B, CUT, C).entries == offered(A, B, SUM, C).entries == [B]
    assert offered(SUM, A, SUM).entries == [A, SUM]


def test_the_records_of_a_dropped_model_are_forgotten():
    play(recorder := Recorder(), A, B)
    recorder.forget(0)
    assert play(recorder, A, B) is None


def test_a_grant_yields_nothing_beyond_a_mark_until_that_is_passed():
    grant = Grant(offered(A, B, MARK, C))
    assert (grant.due(), grant.holds(B[0]), grant.holds(C[0])) == (B[0], True, False)
    grant.advance()
    assert grant.due() is None
    grant.advance()
    assert (grant.due(), grant.holds(C[0])) == (C[0], True)


def test_what_a_failed_pass_has_left_is_due_but_serves_no_other_pass():
    grant = Grant(offered(A, B))
    grant.failed = True
    assert (grant.due(), grant.holds(B[0])) == (B[0], False)
