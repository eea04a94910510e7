"""The reducer averages plain tensors, with no model and no autograd, through any exchange in the table."""

import torch
import torch.distributed as dist

import paceline
from paceline.comm.communicator import Communicator
from paceline.exchange import selector
from paceline.exchange.base import Exchange, Reduced
from paceline.exchange.reducer import Reducer
from paceline.log import Warner
from paceline.plan.options import Options
from tests.engine.harness import check
from tests.engine.test_gradients import train_plainly
from tests.support.ranks import on_ranks

SIZES = [300_000, 7, 900_000, 40]
PRIORITIES = [1, 4, 2, 3]


def tensors_of(rank):
    return [torch.randn(size, generator=torch.Generator().manual_seed(rank)) for size in SIZES]


def average_plain_tensors():
    job = paceline.init()
    comm, tensors, names = Communicator(job.device), tensors_of(job.rank), list("abcd")
    reducer = Reducer(selector.ExchangeSelector(comm, tensors, names, [], Options(), Warner(job.rank)))
    reduction = reducer.begin(PRIORITIES)
    buckets = list(enumerate(reduction.layout.buckets))
    for number, bucket in buckets if job.rank else reversed(buckets):
        reduction.load([number], {index: tensors[index] for index in bucket.members})
        reduction.send()
    reducer.finish(reduction, comm.open_channel("buffers"))
    reduction.wait_for_all()
    comm.close()
    dist.barrier()
    return [reduction.average_of(index).clone() for index in range(len(SIZES))], list(reduction.layout.bucket_of)


def mixed_tensors_of(rank):
    types = [torch.float32, torch.float64, torch.complex64, torch.float32, torch.float64]
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(size, dtype=dtype, generator=generator) for size in (5, 30_000, 200_000) for dtype in types]


def load_all_buckets_at_once(missing):
    job = paceline.init()
    comm, tensors = Communicator(job.device), mixed_tensors_of(job.rank)
    names = list(map(str, range(len(tensors))))
    reducer = Reducer(selector.ExchangeSelector(comm, tensors, names, [], Options(), Warner(job.rank)))
    channel = comm.open_channel("buffers")
    for absent in (), missing if job.rank == 0 else ():  # The first leaves values that None must replace.
        reduction = reducer.begin(range(len(tensors), 0, -1))
        present = {index: None if index in absent else tensor for index, tensor in enumerate(tensors)}
        reduction.load(range(len(reduction.layout.buckets)), present)
        reduction.send()
        reducer.finish(reduction, channel)
        reduction.wait_for_all()
    comm.close()
    dist.barrier()
    return [reduction.average_of(index).clone() for index in range(len(tensors))]


def test_buckets_of_several_types_and_with_missing_tensors_can_be_loaded_together():
    missing, versions = (3, 11), [mixed_tensors_of(rank) for rank in range(3)]
    for index in missing:
        versions[0][index].zero_()
    for averages in on_ranks(3, load_all_buckets_at_once, missing):
        for average, terms in zip(averages, zip(*versions, strict=True), strict=True):
            torch.testing.assert_close(average, sum(terms) / 3, rtol=0, atol=8 * torch.finfo(average.dtype).eps)


def test_tensors_are_averaged_in_whatever_order_they_become_ready():
    expected = [(first + second) / 2 for first, second in zip(tensors_of(0), tensors_of(1), strict=True)]
    for averages, order in on_ranks(2, average_plain_tensors):
        torch.testing.assert_close(averages, expected)
        assert order == [1, 3, 2, 0]


class ThroughRankZero(Exchange):
    """Takes the matrices, and has rank 0 own every value."""

    sliced = False

    def __init__(self, context):
        super().__init__(context)
        self.channel = context.comm.open_channel("exchange")

    def select(self, remaining):
        return {index for index in remaining if self.context.tensors[index].dim() == 2}

    def prepare(self, piece):
        return piece.values

    def submit(self, collective, channel, name, after=()):
        self.context.warner.warn_once("went through rank 0")
        return self.channel.submit(collective, name, after)

    def reduce(self, part, group):
        group.reduce(part)
        shares = [] if group.rank else [range(len(part))]
        return Reduced(lambda: shares, lambda later: later.broadcast(part))


def add_to_the_table():
    selector.EXCHANGES = (ThroughRankZero, *selector.EXCHANGES)


def test_a_new_exchange_is_one_class_and_one_row():
    check(train_plainly, world_size=3, prepare=add_to_the_table, max_grad_norm=0.05, note="went through rank 0")
