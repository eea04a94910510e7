"""How much time each engine adds to the work of a GPU's host in one step: `python -m benchmarks.host_cost`.

It needs no GPU. `tests/support/light_host.py` says what stands in for one.
"""

import argparse
import time
from statistics import mean, median

from tests.support.light_host import ENGINES, MODELS, join_fake_job, make_step

# Some of paceline's work comes only in every 16th step, so a round is that long.
STEPS_IN_A_ROUND = 16


def time_round(step):
    seconds = []
    for _ in range(STEPS_IN_A_ROUND):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return 1000 * mean(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="the engines take turns, and the median counts")
    parser.add_argument("--clip", action="store_true", help="call clip_grad_norm_ in every step")
    arguments = parser.parse_args()
    cuda = join_fake_job()
    for model in MODELS:
        steps = {engine: make_step(cuda, model, engine, clips=arguments.clip) for engine in ENGINES}
        rounds = [{engine: time_round(step) for engine, step in steps.items()} for _ in range(1 + arguments.rounds)][1:]
        added = {engine: median(times[engine] - times["alone"] for times in rounds) for engine in ENGINES[1:]}
        print(f"{model}: a lone worker's step takes {median(times['alone'] for times in rounds):.1f} ms")
        for engine, milliseconds in added.items():
            print(f"  {engine:10} adds {milliseconds:5.2f} ms, {milliseconds / added['ddp']:.2f} times what DDP adds")


if __name__ == "__main__":
    main()
