from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.plan.buckets import ALIGNMENT_BYTES, GradientSpec, cut, pack

SLICE_BYTES = 4096
gradient_lists = st.lists(st.tuples(st.integers(0, 500) | st.integers(0, 40_000), st.sampled_from("ab")), max_size=40)


@settings(derandomize=True, database=None, deadline=None)
@given(gradient_lists)
def test_every_gradient_has_its_own_place_and_every_byte_one_slice(specifications):
    gradients = [GradientSpec(index, size, kind, SLICE_BYTES) for index, (size, kind) in enumerate(specifications)]
    buckets = pack(gradients)
    slices = cut(buckets)

    assert sorted(index for bucket in buckets for index in bucket.offsets_bytes) == list(range(len(gradients)))
    for number, bucket in enumerate(buckets):
        assert len({gradients[index].kind for index in bucket.offsets_bytes}) == 1
        places = [(start, start + gradients[index].size_bytes) for index, start in bucket.offsets_bytes.items()]
        assert all(end <= start for (_, end), (start, _) in pairwise([*places, (bucket.size_bytes, None)]))
        covered = 0
        for piece in (piece for piece in slices if piece.bucket == number):
            assert piece.start_bytes == covered
            assert 0 < piece.size_bytes <= 1.5 * SLICE_BYTES + ALIGNMENT_BYTES
            assert piece.size_bytes % ALIGNMENT_BYTES == 0
            covered += piece.size_bytes
        assert covered == bucket.size_bytes


def test_small_gradients_share_slices_which_start_small():
    buckets = pack([GradientSpec(index, 64, "float", SLICE_BYTES) for index in range(300)])
    assert [piece.size_bytes for piece in cut(buckets)][:4] == [512, 2048, 4096, 4096]


def test_a_large_gradient_is_not_held_up_by_earlier_layers():
    buckets = pack([GradientSpec(index, size, "f", SLICE_BYTES) for index, size in enumerate([64, 40_960, 8])])
    assert 0 not in buckets[1].offsets_bytes
    assert sum(piece.bucket == 1 for piece in cut(buckets)) == 10
