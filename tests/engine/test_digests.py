"""The digests by which replicas are compared notice small differences, and add little rounding of their own."""

import pytest
import torch

from paceline.engine import digests

SHAPES = [(), (5,), (2039,), (64, 64), (256, 64, 3, 3), (3000, 1024)]


def random_like(shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def relative_gap(first, second):
    (projection, norm, _), (other, *_) = digests.summarise_all([first, second]).tolist()
    return abs(projection - other) / norm


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_digest_rounds_no_more_than_it_says(shape, dtype):
    for seed in range(4):
        weight = (random_like(shape, seed) + seed % 2).to(dtype)
        (projection, norm, rounding), (exact, *_) = digests.summarise_all([weight, weight.double()]).tolist()
        assert abs(projection - exact) <= rounding / 2 < 1e-4 * norm
        assert norm == pytest.approx(weight.double().norm().item(), rel=0.02)


def with_one_value_changed(weight, seed):
    changed = weight.clone()
    changed.view(-1)[seed * 7919] += 1
    return changed


@pytest.mark.parametrize(
    "change",
    [
        with_one_value_changed,
        lambda weight, seed: weight + 1e-3 * random_like(weight.shape, seed),
        lambda weight, seed: weight * (1 + 1e-3 * random_like((len(weight), 1), seed)),
        lambda weight, seed: weight.roll(seed, 0),
        lambda weight, seed: weight.roll(seed, 1),
    ],
)
@pytest.mark.parametrize("mean", [0, 1])
def test_projections_differ_by_about_the_distance(change, mean):
    weight = random_like((512, 1024), 0) + mean
    others = [change(weight, seed) for seed in range(1, 33)]
    ratios = torch.tensor([relative_gap(weight, other) * weight.norm() / weight.dist(other) for other in others])
    assert 0.5 < ratios.square().mean().sqrt() < 2


def test_a_digest_does_not_depend_on_strides_and_covers_imaginary_parts():
    weight = random_like((32, 16, 3, 3), 0, torch.complex64)
    assert relative_gap(weight, weight.contiguous(memory_format=torch.channels_last)) < 1e-12
    assert relative_gap(weight, weight.conj_physical()) > 1e-2
