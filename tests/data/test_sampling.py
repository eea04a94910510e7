from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.data.loading import TrainingOrder, validation_batches
from paceline.errors import InputError

quick = settings(derandomize=True, deadline=None, max_examples=60)
orders = st.builds(TrainingOrder, st.integers(1, 80), st.integers(7, 40), st.integers(1, 7), st.integers(0, 2**32 - 1))


def global_batches(order, steps):
    shares = zip(*(order.batches(rank, steps) for rank in range(order.world_size)), strict=True)
    return [[draw for batch in share for draw in batch] for share in shares]


@quick
@given(orders)
def test_an_epoch_shows_every_example_in_full_batches_with_the_fewest_repeats(order):
    batches = global_batches(order, range(order.steps_per_epoch))
    visits = Counter(draw.example for batch in batches for draw in batch)
    assert {len(batch) for batch in batches} == {order.global_batch_size}
    assert sorted(visits) == list(range(order.num_examples))
    assert visits.total() - order.num_examples < order.global_batch_size
    assert max(visits.values()) - min(visits.values()) <= 1


@quick
@given(orders)
def test_workers_together_see_what_one_worker_with_the_global_batch_would(order):
    alone = TrainingOrder(order.num_examples, order.global_batch_size, 1, order.seed)
    assert global_batches(order, range(12)) == list(alone.batches(0, range(12)))


@quick
@given(orders, st.integers(0, 12))
def test_the_order_can_be_taken_up_at_any_step(order, start):
    assert global_batches(order, range(start, 12)) == global_batches(order, range(12))[start:]


@quick
@given(orders)
def test_shares_differ_by_at_most_one(order):
    shares = [len(order.batch(3, rank)) for rank in range(order.world_size)]
    assert shares == [order.share(rank) for rank in range(order.world_size)]
    assert max(shares) - min(shares) <= 1


def test_a_batch_that_would_leave_a_worker_idle_is_refused():
    with pytest.raises(InputError, match=r"number of workers \(4\), but got 3"):
        TrainingOrder(100, global_batch_size=3, world_size=4, seed=0)


def test_each_epoch_and_seed_has_its_own_order_and_augmentation():
    epochs = [batch for seed in (0, 1) for batch in TrainingOrder(50, 50, 1, seed).batches(0, range(2))]
    assert len({tuple(draw.example for draw in epoch) for epoch in epochs}) == 4
    assert len({draw.seed for epoch in epochs for draw in epoch}) == 200


@quick
@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 7))
def test_validation_counts_each_example_once(num_examples, batch_size, world_size):
    batches = [b for rank in range(world_size) for b in validation_batches(num_examples, batch_size, rank, world_size)]
    assert sorted(draw.example for batch in batches for draw in batch) == list(range(num_examples))
    assert all(1 <= len(batch) <= batch_size for batch in batches)
