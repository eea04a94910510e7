"""How much time each engine adds to the work of a GPU's host in one step: `python -m benchmarks.host_cost`.

It needs no GPU. `tests/support/light_host.py` says what stands in for one.
"""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from statistics import median

from tests.support.light_host import ENGINES, EXTRAS, MODELS, join_fake_job, make_step

# Some of paceline's work comes only in every 16th step, so a round is that long.
STEPS_IN_A_ROUND = 16


@cache
def prepare_step(model, engine, extras):
    return make_step(join_fake_job(), model, engine, extras)


def time_round(*settings):
    step = prepare_step(*settings)
    start = time.perf_counter()
    for _ in range(STEPS_IN_A_ROUND):
        step()
    return 1000 * (time.perf_counter() - start) / STEPS_IN_A_ROUND


def time_rounds(model, count, extras):
    """Each engine has a process to itself, so that only paceline pays for its patches to torch."""
    fork = multiprocessing.get_context("fork")
    with ExitStack() as stack:
        pools = {engine: stack.enter_context(ProcessPoolExecutor(1, fork)) for engine in ENGINES}
        return [
            {engine: pool.submit(time_round, model, engine, extras).result() for engine, pool in pools.items()}
            for _ in range(1 + count)
        ][1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50, help="the engines take turns, and the median counts")
    for extra, meaning in EXTRAS.items():
        parser.add_argument(f"--{extra}", action="store_true", help=f"in every step, {meaning}")
    arguments = parser.parse_args()
    extras = tuple(extra for extra in EXTRAS if getattr(arguments, extra))
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # One core may be slower than another.
    for model in MODELS:
        rounds = time_rounds(model, arguments.rounds, extras)
        added = {engine: median(times[engine] - times["alone"] for times in rounds) for engine in ENGINES[1:]}
        print(f"{model}: a lone worker's step takes {median(times['alone'] for times in rounds):.1f} ms")
        for engine, milliseconds in added.items():
            print(f"  {engine:10} adds {milliseconds:5.2f} ms, {milliseconds / added['ddp']:.2f} times what DDP adds")


if __name__ == "__main__":
    main()
