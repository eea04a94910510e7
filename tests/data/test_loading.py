import multiprocessing
import os
import select
import signal

import pytest
import torch

from paceline.data.loading import Sample, TrainingOrder, load_batches
from paceline.errors import InputError, PacelineError

FATAL = -1


class NoisyNumbers:
    def __len__(self):
        return 10

    def __getitem__(self, position):
        if position == FATAL:
            os.kill(os.getpid(), signal.SIGKILL)
        if position >= len(self):
            raise InputError(f"example {position} is bad.")
        return torch.tensor(position), torch.rand(2)


def load(samples, processes):
    with load_batches(NoisyNumbers(), samples, processes=processes, device=torch.device("cpu")) as batches:
        return list(batches)


def test_batches_depend_on_neither_the_number_of_processes_nor_the_global_seed():
    samples = list(TrainingOrder(10, global_batch_size=4, world_size=1, seed=0).batches(0, range(6)))
    torch.manual_seed(1)
    expected = load(samples, processes=0)
    torch.manual_seed(2)
    torch.testing.assert_close(load(samples, processes=3), expected, rtol=0, atol=0)
    assert [numbers.tolist() for numbers, _ in expected] == [[draw.example for draw in batch] for batch in samples]
    assert not torch.equal(expected[0][1], expected[1][1])


@pytest.mark.parametrize("processes", [0, 1])
def test_loading_leaves_the_generator_of_dropout_alone(processes):
    before = torch.get_rng_state()
    load([[Sample(0, seed=5)]], processes)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("processes", [0, 1])
def test_bad_input_arrives_as_its_own_message(processes):
    with pytest.raises(InputError) as caught:
        load([[Sample(0, seed=0)], [Sample(11, seed=0)]], processes)
    assert str(caught.value) == "example 11 is bad."


def test_a_killed_loader_process_is_explained():
    with pytest.raises(PacelineError, match="lower --data-nthreads"):
        load([[Sample(FATAL, seed=0)]], processes=1)


def load_until_told(connection):
    os.setpgid(0, 0)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    samples = TrainingOrder(10, 2, 1, seed=0).batches(0, range(100))
    with load_batches(NoisyNumbers(), samples, processes=2, device=torch.device("cpu")) as batches:
        while count := connection.recv():
            connection.send(len([next(batches) for _ in range(count)]))


def test_loader_processes_outlive_a_signal_to_the_group_but_not_their_parent():
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=load_until_told, args=(theirs,))
    worker.start()
    theirs.close()
    try:
        for number in (signal.SIGTERM, signal.SIGINT, 0):
            ours.send(10)
            assert ours.recv() == 10
            os.killpg(worker.pid, number)
    finally:
        worker.kill()
    # The loader processes inherited the other end, so it closes when the last of them has gone.
    assert select.select([ours], [], [], 30)[0]
    with pytest.raises(EOFError):
        ours.recv()
    worker.join()


def test_a_worker_with_an_empty_shard_gets_no_batches():
    assert load([], processes=1) == []
