"""In a step that is not timed, several buckets are loaded at once, some time after they are ready."""

from unittest import mock

import pytest

from paceline.exchange import reducer
from tests.engine import test_factors
from tests.engine.harness import check, planning_for
from tests.engine.test_cuda import LOOPS
from tests.engine.test_embeddings import train_tied
from tests.engine.test_gradients import keep_an_alias_in_a_hook, read_gradient_in_backward

CASES = {
    **{name: LOOPS[name] for name in ("in backward", "stock clipping", "accumulation", "unused", "checkpointing")},
    "tied": ((train_tied, ""), {}),
    "factors": (test_factors.LOOPS["plain"][0], {"factors": True}),
    "alias in a hook": ((keep_an_alias_in_a_hook, True), {}),
    "read in its own hook": ((read_gradient_in_backward, True), {}),
}


def time_no_step():
    planning_for(slowdown=0.1).start()
    begin = reducer.Reducer.begin

    def begin_untimed(self, *args, **kwargs):
        reduction = begin(self, *args, **kwargs)
        reduction.is_timed = False
        return reduction

    mock.patch.object(reducer.Reducer, "begin", begin_untimed).start()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_ddps_numbers(name):
    loop, options = CASES[name]
    check(*loop, prepare=time_no_step, overlaps=None, note=..., **options)
