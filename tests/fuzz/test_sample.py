import pytest

from tests.fuzz.programs import generate
from tests.fuzz.running import verify


@pytest.mark.parametrize("seed", [*range(16), 31])  # the last has a single rank
def test_a_generated_program_gives_the_references_values_and_the_same_bits_twice(ranks, seed):
    program = generate(seed)
    verify(program, ranks(program.ranks))
