import pytest

from paceline.plan.buckets import divide, link_load, servers_share
from paceline.plan.choice import Links, choose_compression, max_factor_rows
from paceline.plan.treatment import TensorShape, choose_treatments

FOUR = Links(workers=4, hosts=4)


def link_bytes(sizes, compression, links=FOUR):
    return links.sent_bytes(*choose_treatments([TensorShape(sizes)], compression))


def seconds_for_100_mb(compression):
    return link_bytes((5000, 5000), compression) / 1e8


@pytest.mark.parametrize(
    ("load", "codec"),
    [
        (0.2, "none"),
        (1, "none"),
        (2, "bf16"),
        (4, "int8"),
        (7, "int4"),
        (15, "2bit"),
        (20, "lowrank"),
        (900, "lowrank"),
    ],
)
def test_auto_takes_the_mildest_codec_that_a_step_hides_or_else_the_strongest(load, codec):
    # The exact exchange takes 1.5 s, and backward is two thirds of a step.
    assert choose_compression(seconds_for_100_mb, 1 / load) == codec


def test_auto_takes_whichever_sends_least_if_none_is_hidden():
    assert choose_compression(lambda name: 5.0 if name in ("2bit", "lowrank") else 9.0, 1.0) == "2bit"


def test_factors_are_for_wide_layers_with_short_batches():
    def max_rows(sizes, compression):
        return max_factor_rows(*sizes, 4, FOUR, link_bytes(sizes, compression))

    assert max_rows((4096, 4096), "2bit") < 128 <= max_rows((4096, 4096), "none") < 2048
    assert max_rows((64, 10), "none") == 0


def test_servers_relieve_the_links_of_all_but_low_rank_factors():
    savings = [
        link_bytes((999, 999), name) / link_bytes((999, 999), name, Links(4, 4, 4)) for name in ("2bit", "lowrank")
    ]
    assert savings == [1.5, 1]


@pytest.mark.parametrize("hosts", range(2, 9))
def test_servers_links_are_as_busy_as_the_workers(hosts):
    for servers in range(1, hosts + 1):
        assert hosts * servers_share(hosts, servers) / servers == pytest.approx(link_load(hosts, servers))
    assert [link_load(hosts, k) for k in (0, hosts, 2 * hosts)] == pytest.approx([2 * (hosts - 1) / hosts, 1, 1])


@pytest.mark.parametrize(("count", "owners"), [(0, 2), (2, 5), (100, 7)])
def test_shares_are_even_and_cover_everything_once(count, owners):
    shares = divide(count, owners)
    assert [thing for share in shares for thing in share] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
