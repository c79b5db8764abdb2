"""A sample of the generated programs: for each thing that they can do, the first seed that does it."""

import itertools

import pytest

from tests.fuzz.programs import HARDEST, generate
from tests.fuzz.running import verify
from tests.fuzz.steady import DEPARTURES
from tests.reference import full

DEVICES = ("cpu", "emu")


def verify_first(ranks, device, fits, plain=True, first=0):
    programs = (generate(seed, plain) for seed in itertools.count(first))
    program = next(each for each in programs if each.device == device and fits(each))
    print(f"python -m tests.fuzz --programs 1 --first {program.seed}" + " --plain" * plain)
    verify(program, ranks(program.ranks, device))


def on_devices_in_turn(names):
    """`make test` runs every second name, on one of the devices. Written tests cover each of them too."""
    return [
        pytest.param(name, device, marks=[pytest.mark.full] * (turn % 4 != 2 * place))
        for turn, name in enumerate(names)
        for place, device in enumerate(DEVICES)
    ]


def gathers_each_layer(program, ranks=2):
    """Stage 3 over the network, in full precision: the most transfers, and the closest comparison."""
    wanted = {"stage": 3, "transport": "network", "units": True, "shard_size": ranks, "precision": None}
    small = len(program.layers) <= 4 and len(program.settings) == 1
    return small and program.ranks == ranks and not program.alike and wanted.items() <= program.settings[0].items()


@pytest.mark.parametrize(("departure", "device"), on_devices_in_turn([name for name in DEPARTURES if name != HARDEST]))
def test_ranks_may_leave_a_steady_stretch_and_come_back_to_it(ranks, departure, device):
    verify_first(ranks, device, lambda program: program.departures == [departure] and gathers_each_layer(program))


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize(("device", "blocking"), [("cpu", True), full("cpu", False), full("emu", True), ("emu", False)])
def test_a_rank_may_skip_a_block_for_a_new_collective_while_others_prefetch(ranks, device, size, blocking):
    def fits(program):
        prefetches = program.settings[0]["overlap"]["enabled"] and program.blocking == blocking
        return program.departures == [HARDEST] and gathers_each_layer(program, size) and prefetches

    verify_first(ranks, device, fits)


KINDS = {
    "one rank": lambda program, settings: program.ranks == 1,
    "stage 1, steady": lambda program, settings: settings["stage"] == 1 and program.ranks == 2 and program.departures,
    "stage 2, steady": lambda program, settings: settings["stage"] == 2 and program.ranks == 2 and program.departures,
    "offload": lambda program, settings: len(settings["memory"]) > 1 and program.ranks == 2 and program.departures,
    "three ranks": lambda program, settings: program.ranks == 3 and not program.departures,
    "two shard groups": lambda program, settings: (program.ranks, settings["shard_size"]) == (4, 2),
    "precision": lambda program, settings: settings["precision"] and program.ranks == 2,
    "two models": lambda program, settings: len(program.settings) == program.ranks == 2 and not program.departures,
}


@pytest.mark.parametrize(("kind", "device"), on_devices_in_turn(KINDS))
def test_a_generated_program_gives_the_references_values_and_the_same_bits_twice(ranks, kind, device):
    verify_first(ranks, device, lambda program: KINDS[kind](program, program.settings[0]))


HABITS = ["rerun", "selective", "saved_hooks", "function_mode", "autocast", "read_state", "replace_state"]


@pytest.mark.parametrize(("habit", "device"), on_devices_in_turn(HABITS))
def test_so_does_one_with_the_habits_of_others_code(ranks, habit, device):
    def fits(program):
        return gathers_each_layer(program) and not program.departures and repr(habit) in repr(program.actions)

    verify_first(ranks, device, fits, plain=False, first=100 * HABITS.index(habit))
