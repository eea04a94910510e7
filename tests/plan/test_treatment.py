import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.codecs import COMPRESSIONS
from paceline.plan.treatment import MOST_RANK, TensorShape, choose_treatments

BLOCK_OF_GPT2 = [(768,), (768, 2304), (2304,), (768, 768), (768, 3072), (3072, 768)]


def treat(sizes, compression, **options):
    return choose_treatments(list(map(TensorShape, sizes)), compression, **options)


def methods(sizes, compression, **options):
    return [treatment.method for treatment in treat(sizes, compression, **options)]


def ratio_of(sizes, **options):
    return 4 * sum(map(math.prod, sizes)) / sum(each.sent_bytes for each in treat(sizes, "lowrank", **options))


@pytest.mark.parametrize("compression", ["int4", "2bit", "lowrank"])
def test_small_vectors_get_a_finer_codec_and_exempt_tensors_none(compression):
    expected = ["int8", compression, "int8", "none", compression, compression]
    assert methods(BLOCK_OF_GPT2, compression, uncompressed={3}) == expected


@pytest.mark.parametrize("compression", ["none", "bf16", "int8"])
def test_mild_codecs_treat_all_alike(compression):
    assert set(methods(BLOCK_OF_GPT2, compression)) == {compression}


def test_vectors_never_take_much_of_the_traffic():
    assert methods([(10**6,), (5,)], "2bit") == ["2bit", "int8"]
    assert methods([(512, 128), (1024,)] * 10, "lowrank") == ["lowrank", "int4"] * 10


def test_matrices_too_thin_for_factors_take_two_bits():
    assert methods([(768, 8), (8, 768), (0, 5), (768, 768)], "lowrank")[::3] == ["2bit", "lowrank"]


@pytest.mark.parametrize(
    ("sizes", "matrix"),
    [((512, 256, 3, 3), (512, 2304)), ((1, 197, 768), (197, 768)), ((8, 1024, 4096), (8192, 4096))],
)
def test_a_tensor_is_viewed_as_its_squarest_matrix(sizes, matrix):
    assert TensorShape(sizes).as_matrix() == matrix


def test_the_ratio_is_met_by_small_matrices_and_exceeded_by_large_ones():
    assert 64 <= ratio_of([(512, 128)] * 9) < 72
    assert 32 <= ratio_of([(512, 128)], ratio=32) < 35
    assert 120 < ratio_of(BLOCK_OF_GPT2) < 140


def test_by_default_a_tiny_model_is_not_compressed_further_than_gains_time():
    assert 30 < ratio_of([(512, 128)] * 4) < 35
    assert ratio_of([(96, 96)] * 5) < 18 < 60 < ratio_of([(96, 96)] * 5, ratio=64)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 9) | st.integers(0, 50_000), max_size=4), st.sampled_from(COMPRESSIONS[:-1]))
def test_any_shape_has_a_treatment_and_any_rank_fits_its_matrix(sizes, compression):
    (treatment,) = treat([sizes], compression, ratio=16)
    if treatment.method == "lowrank":
        first, second = treatment.ranks
        assert 0 < first <= second <= min(MOST_RANK, min(TensorShape(sizes).as_matrix()) // 2) - first
        assert treatment.sent_bytes < treat([sizes], "2bit")[0].sent_bytes
    else:
        assert not treatment.ranks
