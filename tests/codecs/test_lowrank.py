"""The arithmetic of low-rank compression on one host, with no codec for the factors."""

import math

import pytest
import torch

from paceline.codecs import lowrank, temporaries
from paceline.codecs.lowrank import LowRankCoder, Matrix

ROWS, COLUMNS, RANKS = 64, 96, (5, 7)


class Host:
    def __init__(self):
        self.coder = LowRankCoder([Matrix(0, ROWS, COLUMNS, *RANKS)], torch.device("cpu"))
        self.residual = torch.zeros(ROWS * COLUMNS, dtype=lowrank.RESIDUAL_TYPE)

    def summarise(self, gradient):
        self.values = gradient.flatten().clone()
        measured = self.coder.measure(self.values, self.residual, torch.ones(()), rescales=self.coder.count_step())
        return self.coder.summarise(measured)

    def send(self, gradient):
        scales = self.coder.agree(self.summarise(gradient))
        factors = self.coder.project(self.values, scales)
        self.coder.keep_the_rest(factors, scales, self.values, self.residual, torch.ones(()))
        self.coder.expand(factors, scales, self.values)
        self.coder.update_bases(factors)
        return self.values.view(ROWS, COLUMNS)


def noise(*shape, seed=0):
    return torch.randn(shape or (ROWS, COLUMNS), generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_what_was_sent_and_what_is_kept_add_up_and_little_is_kept(size):
    host, gradients = Host(), [noise(seed=step) * size for step in range(200)]
    sent, exact = sum(map(host.send, gradients)), sum(gradients)
    assert (sent + host.residual.view_as(sent) - exact).norm() < 0.02 * exact.norm()
    assert host.residual.norm() < 4 * gradients[0].norm()


def test_working_in_pieces_changes_only_the_rounding(monkeypatch):
    def send_some():
        host = Host()
        return torch.stack([host.send(noise(seed=step)) for step in range(3)]), host.residual.float()

    whole = send_some()
    monkeypatch.setattr(temporaries, "CACHED_VALUES", 100)
    monkeypatch.setattr(temporaries, "_LARGEST_HEAP_BYTES", 100)
    for found, expected in zip(send_some(), whole, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_gradient_of_low_rank_soon_arrives_whole():
    host, gradient = Host(), noise(ROWS, 3) @ noise(3, COLUMNS, seed=1)
    *_, last = (host.send(gradient) for _ in range(30))
    assert (last - gradient).norm() < 0.03 * gradient.norm()


def test_small_rows_and_columns_are_sent_as_well_as_large_ones():
    sizes = torch.logspace(-6, 0, ROWS)[:, None] * torch.logspace(0, -3, COLUMNS)
    host, gradient = Host(), noise()
    error = sum(host.send(gradient * sizes) for _ in range(1000)) / sizes / 1000 - gradient
    assert max(error.square().mean(dim).max() for dim in (0, 1)) < 0.02


def test_a_row_that_outgrows_its_scale_spoils_no_other_and_arrives_later():
    sizes, host, sent, exact = torch.ones(ROWS, 1), Host(), 0, 0
    for step in range(60):
        sizes[0] = 5 if step == 21 else 1e-4
        gradient = noise(seed=step) * sizes
        sent, exact = sent + (decoded := host.send(gradient)), exact + gradient
        assert decoded[1:].norm() < 2 * gradient[1:].norm()
    assert (sent - exact)[0].norm() < 0.3 * exact[0].norm()


def test_a_step_without_a_gradient_sends_nothing_and_loses_nothing():
    host = Host()
    host.send(noise())
    kept = host.residual.clone()
    assert not host.send(torch.zeros(ROWS, COLUMNS)).any()
    assert torch.equal(host.residual, kept)
    assert host.send(noise()).norm() > 0.3 * noise().norm()


@pytest.mark.parametrize("between", [0, math.inf])
def test_the_bases_outlast_steps_without_a_gradient_or_with_an_overflow(between):
    host, gradient = Host(), noise(ROWS, 3) @ noise(3, COLUMNS, seed=1)
    for _ in range(30):
        last = host.send(gradient)
        host.send(torch.full_like(gradient, between))
    # An overflow drops the residual, which would have taken the gain back.
    expected = gradient * lowrank.GAIN if between else gradient
    assert (last - expected).norm() < 0.05 * gradient.norm()


def test_one_huge_gradient_does_not_fill_the_steps_after_it():
    host = Host()
    sizes = [host.send(noise(seed=step) * (1000 if step == 40 else 1)).norm() / noise().norm() for step in range(80)]
    assert sizes[40] > 100 and max(sizes[41:]) < 5 and sizes[60] < 2


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_an_overflow_shows_and_leaves_a_finite_state(poison):
    host, gradient = Host(), noise()
    gradient[5, 7] = poison
    for _ in range(3):  # with new scales, and without
        assert not host.send(gradient).isfinite().all()
        assert host.send(noise()).isfinite().all()


@pytest.mark.parametrize("terms", [8, 256])
def test_the_product_is_exact_in_any_order_and_at_any_matmul_precision(terms):
    operands = [noise(terms, 50) * torch.logspace(-20, 10, 50), noise(terms, 50, seed=1), torch.full((terms, 1), 1.999)]
    first, second, largest = map(lowrank._to_fixed_point, operands)
    for left, right in (first, second), (largest, largest):
        assert torch.equal(left.bfloat16().float(), left)
        assert torch.equal((left.T @ right).double(), left.T.double() @ right.double())


def test_hosts_whose_bases_differ_all_start_again_from_the_same():
    hosts = [Host(), Host()]
    for differs in False, True:
        for host in hosts:
            host.send(noise())
        hosts[1].coder.states()[0][0][0, 0] += differs * 2.0**-12
        maxima = torch.maximum(*(host.summarise(noise()) for host in hosts))
        for host in hosts:
            host.coder.agree(maxima)
        first, second = (host.coder.states()[0][0] for host in hosts)
        assert torch.equal(first, second) and first.any() != differs
    gradient = noise(ROWS, 1) @ noise(1, COLUMNS)
    sent = [hosts[0].send(gradient).clone() for _ in range(20)]
    assert not sent[0].any() and torch.cosine_similarity(sent[-1].flatten(), gradient.flatten(), dim=0) > 0.9
