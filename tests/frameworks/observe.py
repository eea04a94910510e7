"""Runs a script, and prints the share of its updates that paceline deferred: `python observe.py SCRIPT ARGUMENT...`"""

import math
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

from paceline.engine import busy_cores, overlap
from tests.engine.harness import count_updates

sys.path[0] = str(Path(sys.argv[1]).parent)
overlap._DEFERRAL_SECONDS["cpu"] = 0  # However short the wait would be.
busy_cores._MOST_IDLE_SHARE = -math.inf  # However busy the cores are.
with ExitStack() as patches:
    deferred, every = count_updates(patches)
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
print(f"deferred {sum(deferred) / sum(every)}")
