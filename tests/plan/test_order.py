import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.plan.order import Measurement, Phase, Tuner, busy_seconds, plan_sends


def order_of(plan):
    return [send.slice for send in plan.sends]


def test_a_fast_link_follows_backward():
    plan = plan_sends([3, 2, 1, 0], [0.1] * 4, channels=1, open_channels=1)
    assert order_of(plan) == [3, 2, 1, 0]
    assert plan.tail_seconds == pytest.approx(0.1)


def test_on_a_slow_link_the_first_layers_overtake():
    plan = plan_sends([3, 2, 1, 0, 0], [1.6] * 5, channels=2, open_channels=2)
    assert order_of(plan) == [3, 2, 0, 1, 4]
    assert [send.channel for send in plan.sends] == [0, 1, 0, 1, 0]
    assert plan.tail_seconds == pytest.approx(5)


def test_the_first_layers_do_not_queue_behind_a_backlog():
    plan = plan_sends([10, 0, 0, 0, 0], [4] * 5, channels=1, open_channels=2)
    assert [send[:2] for send in plan.sends] == [(1, 0), (2, 0), (3, 0), (0, 1), (4, 1)]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 10), st.floats(0, 10)), max_size=30), st.sampled_from([1, 2, 4]))
def test_any_timings_give_each_slice_one_turn(timings, channels):
    plan = plan_sends([ready for ready, _ in timings], [wire for _, wire in timings], channels, open_channels=4)
    assert sorted(order_of(plan)) == list(range(len(timings)))
    assert all(0 <= send.channel < 4 for send in plan.sends)


def test_gathers_fill_the_time_that_reduces_leave_and_go_in_forwards_order():
    plan = plan_sends([4, 3.5, 0, 0, 0], [2] * 5, channels=1, open_channels=1, gather_share=0.5)
    phases = [(send.slice, send.phase.name.lower()) for send in plan.sends]
    assert phases[:6] == [(2, "reduce"), (3, "reduce"), (4, "reduce"), (2, "gather"), (0, "reduce"), (1, "reduce")]
    assert phases[6:] == [(0, "gather"), (1, "gather"), (3, "gather"), (4, "gather")]
    assert plan.tail_seconds == pytest.approx(6)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 10), st.floats(0, 10)), max_size=30), st.sampled_from([1, 2, 4]))
def test_any_timings_reduce_each_slice_once_and_then_gather_it_once(timings, channels):
    plan = plan_sends([ready for ready, _ in timings], [wire for _, wire in timings], channels, 4, gather_share=0.5)
    for index in range(len(timings)):
        phases = [send.phase for send in plan.sends if send.slice == index]
        assert phases in ([Phase.BOTH], [Phase.REDUCE, Phase.GATHER])


def plans_on(links):
    """The plan of each step, given the seconds a byte takes on so many channels. Timings come two steps late."""
    tuner, plans = Tuner([1] * 4, (2, 1, 4)), []
    for step in range(len(links)):
        if step >= 2:
            channels = plans[step - 2].channels
            tuner.observe(Measurement(channels, links[step - 2](channels), [3, 2, 1, 0]))
        plans.append(tuner.next_plan())
    return plans


@pytest.mark.parametrize("flows_to_fill", [1, 2, 4])
def test_the_fifth_step_has_the_fewest_channels_that_fill_the_link(flows_to_fill):
    plans = plans_on([lambda channels: 1 / min(channels, flows_to_fill)] * 12)
    assert {plan.channels for plan in plans[4:]} == {flows_to_fill}


def test_order_and_channels_follow_a_link_that_changes():
    plans = plans_on([lambda channels: 0.1] * 10 + [lambda channels: 40 / channels] * 15)
    assert (plans[9].channels, order_of(plans[9])) == (1, [3, 2, 1, 0])
    assert all((plan.channels, order_of(plan)) == (4, [3, 0, 1, 2]) for plan in plans[20:])


def test_a_link_that_becomes_much_faster_is_soon_believed():
    plans = plans_on([lambda channels: 40] * 10 + [lambda channels: 0.1] * 15)
    assert order_of(plans[9]) == [3, 0, 1, 2]
    assert all(plan.tail_seconds == pytest.approx(0.1) for plan in plans[20:])


@pytest.mark.parametrize("misleading", [[0.6] * 4, [1, 5, 1, 5]], ids=["an idle link flatters", "accidents"])
def test_misleading_steps_barely_move_the_plan(misleading):
    plans = plans_on([lambda channels, cost=cost: 2 * cost for cost in [1] * 8 + misleading + [1] * 4])
    assert all(plan.tail_seconds == pytest.approx(plans[7].tail_seconds, rel=0.1) for plan in plans[7:])


def test_overlapping_intervals_count_once():
    assert busy_seconds([(5, 6), (0, 2), (1, 3), (1.5, 2.5)]) == 4


def test_a_slice_that_can_wait_leaves_the_link_clear_for_the_last_gradient():
    ready_seconds, wire_seconds = [10, 9.5, 0, 0], [0.1, 0.1, 6, 4]

    def order(quiet_seconds):
        return [send.slice for send in plan_sends(ready_seconds, wire_seconds, 1, 4, 0, quiet_seconds).sends]

    assert (order(0), order(1)) == ([2, 3, 0, 1], [2, 1, 0, 3])


def test_an_idle_link_needs_only_a_few_triggers_late_in_backward():
    assert plan_sends(range(20, 0, -1), [0.05] * 20, channels=1, open_channels=1).triggers == {3, 1}


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 10), st.floats(0.01, 10)), min_size=1, max_size=30))
def test_sending_only_at_the_triggers_takes_no_longer(timings):
    ready, wire = zip(*timings, strict=True)
    plan = plan_sends(ready, wire, channels=1, open_channels=1)
    looks, now = [max(ready), *(ready[index] for index in plan.triggers)], 0
    for index in order_of(plan):
        now = max(now, min(look for look in looks if look >= ready[index])) + wire[index]
    assert now - max(ready) == pytest.approx(plan.tail_seconds)


@pytest.mark.parametrize(("enough", "tried"), [(4, [4, 8]), (16, [4, 8, 16, 32])])
def test_with_latency_channels_double_for_as_long_as_that_gains_a_lot(enough, tried):
    tuner, found = Tuner([100] * 64, (4, 8, 16, 32)), []
    while (plan := tuner.next_plan()) and tuner.is_trying:
        found.append(plan.channels)
        seconds_per_byte = 1 / min(plan.channels, 1.1 * enough)
        tuner.observe(Measurement(plan.channels, seconds_per_byte, range(64, 0, -1)))
    assert (found, plan.channels) == (tried, enough)
