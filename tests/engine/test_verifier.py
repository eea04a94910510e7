"""`PACELINE_VERIFY` passes a sound engine and catches a faulty one."""

from unittest import mock

import pytest

from paceline.engine.partial_step import PartialStep
from paceline.exchange.all_reduce import AllReduce
from tests.engine.harness import check, train
from tests.engine.test_averaging import keep_an_average
from tests.engine.test_clipping import clip, scale_the_loss
from tests.engine.test_gradients import accumulate, train_plainly
from tests.engine.test_models import follow_route, train_model
from tests.engine.test_optimizers import use_lbfgs, use_stock_optimizer
from tests.support.ranks import outcomes_on_ranks

VERIFY = {"env": {"PACELINE_VERIFY": "3"}}


@pytest.mark.parametrize(
    ("loop", "options"),
    [
        ((use_stock_optimizer, "Adam", {}), {}),
        ((use_stock_optimizer, "Adam", {}), {"update_in_backward": True}),
        ((train_plainly,), {"max_grad_norm": 0.01}),
        ((clip, "twice"), {}),
        ((keep_an_average, "ema"), {}),
        ((accumulate, True), {}),
        ((scale_the_loss, True, False), {}),
        ((follow_route, "different on every rank", False), {}),
        ((train_model, "mixed types"), {}),
        ((use_lbfgs,), {}),
    ],
    ids=[
        "adam",
        "in backward",
        "max_grad_norm",
        "clipped",
        "ema",
        "no_sync",
        "scaler",
        "unused",
        "mixed types",
        "lbfgs",
    ],
)
def test_a_sound_run_is_confirmed_and_unchanged(loop, options):
    result = check(*loop, overlaps=None, note=..., job=VERIFY, **options)
    assert sum("verified 3 steps" in note for note in result.notes) == 1


def train_with_a_fault(where):
    reduce = AllReduce.reduce_across_hosts
    if where == "averaged gradient":
        fault = mock.patch.object(
            AllReduce,
            "reduce_across_hosts",
            lambda self, p, *args: reduce(self, p._replace(values=p.values[:-20]), *args),
        )
    else:
        fault = mock.patch.object(PartialStep, "run", lambda *_: None)
    with fault:
        train("paceline", train_plainly)


@pytest.mark.parametrize("where", ["averaged gradient", "updated weight"])
def test_a_fault_is_reported_with_its_step_and_parameter(where):
    for failure in outcomes_on_ranks(2, train_with_a_fault, where, **VERIFY):
        assert f"the {where} of " in failure.message
        assert "differs from that of a plain all-reduce" in failure.message


def test_a_value_that_is_no_number_is_refused():
    (failure,) = outcomes_on_ranks(1, train, "paceline", train_plainly, env={"PACELINE_VERIFY": "yes"})
    assert "PACELINE_VERIFY must be a number of steps, or 0 for no checks, but is 'yes'" in failure.message
