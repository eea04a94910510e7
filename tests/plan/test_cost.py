import pytest

from paceline.plan.cost import Cluster, Machine, Workload, ddp_seconds, paceline_seconds, predict, remedies
from paceline.plan.treatment import TensorShape

# 100 MB of gradients cross each link of a ring of four 1.5 times, which takes 1.2 s at 1 Gb/s.
FOUR = [Machine(name, 1, 1e9) for name in "abcd"]


def workload(step_seconds):
    return Workload(gradient_bytes=100_000_000, batch_size=32, step_seconds=step_seconds)


@pytest.mark.parametrize(
    ("step_seconds", "scaling", "ddp_scaling"), [(2.4, 0.99, 0.938), (1.2, 0.979, 0.75), (0.6, 0.5, 0.429)]
)
def test_the_wire_hides_behind_a_whole_step_and_for_ddp_behind_backward(step_seconds, scaling, ddp_scaling):
    prediction = predict(workload(step_seconds), FOUR)
    assert prediction.wire_seconds == pytest.approx(1.2)
    assert (prediction.scaling, prediction.ddp_scaling) == pytest.approx((scaling, ddp_scaling), abs=1e-3)
    assert prediction.samples_per_second == pytest.approx(prediction.scaling * 4 * 32 / step_seconds)


def test_the_slowest_link_sets_the_pace_and_one_machine_uses_none():
    assert predict(workload(1), [*FOUR[:3], Machine("d", 1, 1e8)]).wire_seconds == pytest.approx(12)
    assert predict(workload(1), [Machine("a", 4, 1e8)]).scaling == 1


def test_a_hosts_workers_share_one_crossing_of_its_link_but_under_ddp_do_not():
    pairs = Cluster(hosts=2, workers=8, bits_per_second=1e9)
    assert paceline_seconds(workload(0.3), pairs) == pytest.approx(0.8)
    assert ddp_seconds(workload(0.3), pairs) == pytest.approx(0.1 + 0.8 * 14 / 8)


@pytest.mark.parametrize(
    ("servers", "compression", "seconds"),
    [(0, "none", 1.2), (2, "none", 0.96), (4, "none", 0.8), (9, "none", 0.8), (0, "bf16", 0.6), (4, "bf16", 0.4)],
)
def test_servers_and_codecs_shorten_the_wire(servers, compression, seconds):
    seconds *= 1 + bool(servers) * 2**20 / 1e8  # the last slice's way back
    assert paceline_seconds(workload(0.1), Cluster(4, 4, 1e9, servers), compression) == pytest.approx(seconds)


def test_latency_slows_a_long_ring_but_neither_a_short_one_nor_owners():
    def step(hosts, compression="none"):
        return paceline_seconds(workload(0.01), Cluster(hosts, hosts, 1e10, latency_seconds=1e-4), compression)

    assert step(8) == pytest.approx(0.08 * 14 / 8)
    assert step(256) == pytest.approx((0.08 * 510 / 256 + 48 * 510 * 1e-4) / 4)
    assert step(256, "bf16") == pytest.approx(0.04 * 510 / 256)


def test_a_long_round_trip_delays_only_the_first_slice():
    near, far = (Cluster(4, 4, 1e8, latency_seconds=seconds) for seconds in (0, 0.05))
    assert paceline_seconds(workload(1), far, "2bit") == pytest.approx(
        paceline_seconds(workload(1), near, "2bit") + 0.1
    )


def test_low_rank_factors_of_known_shapes_take_less_than_is_assumed_of_unknown_ones():
    known = workload(0.001)._replace(shapes=[TensorShape((1000, 1000))] * 25)
    assert predict(workload(0.001), FOUR, "lowrank").wire_seconds == pytest.approx(1.2 / 64)
    assert predict(known, FOUR, "lowrank").wire_seconds == pytest.approx(1.2 / 128, rel=0.03)


def test_a_hidden_network_needs_no_remedy():
    assert remedies(workload(2), FOUR) == []


def test_even_links_call_for_the_smallest_multiple_of_the_batch_that_hides_them():
    remedy = remedies(workload(0.5), FOUR)[0]
    assert "--batch-size 96" in remedy.advice
    assert remedy.samples_per_second == pytest.approx(4 * 32 / 0.5, rel=0.03)


@pytest.mark.parametrize(
    ("step_seconds", "codec"), [(0.7, "bf16"), (0.5, "int8"), (0.2, "int4"), (0.1, "2bit"), (0.05, "lowrank")]
)
def test_the_last_remedy_is_the_mildest_codec_that_hides_the_wire(step_seconds, codec):
    remedy = remedies(workload(step_seconds), FOUR)[-1]
    assert f"--compression {codec}," in remedy.advice
    assert remedy.samples_per_second == pytest.approx(4 * 32 / step_seconds, rel=0.03)


@pytest.mark.parametrize("megabits", [30, 50, 70])
def test_a_lossy_codec_is_named_only_after_the_exact_remedies(megabits):
    found = remedies(workload(3), [*FOUR[:2], Machine("slow", 1, megabits * 1e6)])
    assert [remedy.advice.split()[0] for remedy in found] == ["leave", "use", "accumulate", "use"]
    assert ["--compression" in remedy.advice for remedy in found] == [False, False, False, True]


def test_accumulation_shares_one_exchange_among_its_batches_and_hides_it_behind_one():
    once, eight = predict(workload(0.5), FOUR), predict(workload(0.5)._replace(accumulation=8), FOUR)
    assert (eight.wire_seconds, eight.step_seconds) == (once.wire_seconds, pytest.approx(7 * 0.5 + once.wire_seconds))
    assert eight.samples_per_second == pytest.approx(8 * 4 * 32 / eight.step_seconds)
    assert once.scaling < eight.ddp_scaling < eight.scaling == pytest.approx(8 * 0.5 / eight.step_seconds)


def test_leaving_a_slow_machine_out_is_offered_with_what_it_gains():
    remedy, *_ = remedies(workload(2), [*FOUR[:3], Machine("slow", 1, 1e8)])
    assert remedy == ("leave slow out of the hostfile", pytest.approx(3 * 32 / 2, rel=0.03))
