import signal
import threading

import pytest
import torch
import torch.distributed as dist

import paceline
from paceline.comm import groups
from paceline.comm.communicator import Communicator
from tests.support.ranks import on_ranks


def values_of(rank, size):
    return torch.arange(size, dtype=torch.float64) * 10**rank


def run_every_collective(group, results):
    for size in 1, 3, 50:
        summed, reduced, sent = (values_of(group.rank, size) for _ in range(3))
        group.all_reduce(summed)
        group.reduce(reduced)
        group.broadcast(sent)
        results[size] = summed, reduced, sent, group.all_gather(values_of(group.rank, size))


def use_two_groups_at_once():
    groups._CHUNK_BYTES = 160
    comm, results = Communicator(paceline.init().device), [{}, {}]
    both = [comm.open_groups(comm.everyone) for _ in results]
    threads = [threading.Thread(target=run_every_collective, args=pair) for pair in zip(both, results, strict=True)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    comm.close()
    return results


@pytest.mark.parametrize("world_size", [1, 3, 6])
def test_collectives_by_messages_also_where_groups_share_connections(world_size):
    for rank, results in enumerate(on_ranks(world_size, use_two_groups_at_once)):
        for by_size in results:
            assert len(by_size) == 3
            for size, (summed, reduced, sent, gathered) in by_size.items():
                everyone = torch.stack([values_of(other, size) for other in range(world_size)])
                assert torch.equal(gathered, everyone) and torch.equal(summed, everyone.sum(0))
                assert torch.equal(sent, everyone[0]) and (rank or torch.equal(reduced, summed))


def be_interrupted_in_a_wait():
    def interrupt():
        signal.raise_signal(signal.SIGUSR1)
        dist.barrier()

    def handle(*_arguments):
        raise RuntimeError("from the handler")

    signal.signal(signal.SIGUSR1, handle)
    rank = paceline.init().rank
    group = groups.CollectiveGroup(dist.new_group(backend="gloo"))
    if rank:
        dist.barrier()
        return group.all_gather(torch.tensor([rank])).tolist()
    arrival = group.start_all_gather(torch.tensor([rank]))
    (timer := threading.Timer(0.5, interrupt)).start()
    with pytest.raises(RuntimeError, match="from the handler"):
        arrival.ends_within(30)
    timer.join()
    return arrival.wait().tolist()


def test_an_error_that_a_signals_handler_raises_in_a_wait_is_not_taken_for_a_timeout():
    assert on_ranks(2, be_interrupted_in_a_wait) == [[[0], [1]]] * 2
