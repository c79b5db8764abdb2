"""`python -m tests.fuzz --programs N [--first SEED]`: run generated training programs against the reference."""

import argparse
import pprint
import sys
import traceback

import torch

from tests.fuzz.programs import generate
from tests.fuzz.running import verify
from tests.ranks import RankPool


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=2000, help="how many to run; a single one is printed too")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first")
    options = parser.parse_args()
    torch.set_num_threads(1)
    pools, failed = {size: RankPool(size) for size in range(1, 5)}, []
    try:
        for done, seed in enumerate(range(options.first, options.first + options.programs), 1):
            program = generate(seed)
            if options.programs == 1:
                pprint.pp(program, width=120)
            try:
                verify(program, pools[program.ranks])
            except Exception:
                failed.append(seed)
                print(f"Seed {seed} failed. Run it alone with --programs 1 --first {seed}\n{traceback.format_exc()}")
            if done % 50 == 0 or done == options.programs:
                print(f"{done - len(failed)} of {done} passed" + f"; failed: {failed}" * bool(failed), flush=True)
    finally:
        for pool in pools.values():
            pool.close()
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
