import ctypes
import os
import re
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest
import torch
import torch.distributed as dist
import zmq
from zmq.utils.monitor import recv_monitor_message

import paceline
from paceline import kvstore
from paceline.errors import InputError, PacelineError
from paceline.server import announcement_key, job_client, serve
from paceline.server.client import Call
from paceline.server.server import make_token
from paceline.server.wire import MAX_FRAME_BYTES, peer_timeout_seconds
from tests.server.jobs import on_workers, running, server_pids
from tests.support.network import emulated_network

LOST = "lost its connection to the job"


def training_store(name="dist_sync", size=200_000):
    kv, weights = kvstore.create(name), torch.zeros(size)
    kv.set_optimizer(kvstore.optimizer("sgd", learning_rate=1))
    kv.init("w", weights)
    return kv, weights


def train_until_error(name, victim, signal_number):
    """At step 2, rank 1 signals itself or a server. Returns the error and how long the failing call took."""
    kv, weights = training_store(name)
    for step in range(100_000):
        if step == 2 and kv.rank == 1:
            os.kill(server_pids()[0] if victim == "server" else os.getpid(), signal_number)
        began = time.monotonic()
        try:
            kv.pushpull("w", torch.ones_like(weights), out=weights)
        except PacelineError as error:
            with pytest.raises(PacelineError, match=LOST):
                kv.barrier()
            return str(error), time.monotonic() - began
        time.sleep(0.01)
    return None


def assert_error_names(job, ranks, culprit):
    for rank in ranks:
        message, seconds = job.outcome(rank)
        assert re.search(f"rank {rank} {LOST}: .*{culprit}", message) and seconds < 30


def test_a_killed_server_is_named_on_every_worker():
    with running(2, 2, train_until_error, "dist_sync", "server", signal.SIGKILL) as job:
        assert_error_names(job, [0, 1], r"server 0 at 127\.0\.0\.1:\d+ has died")
        assert [job.status(process) for process in (*job.workers, job.servers[1])] == [0, 0, 1]


@pytest.mark.parametrize(("name", "servers"), [("dist_sync", 0), ("dist_async", 1)])
def test_a_killed_worker_is_named_on_the_others(name, servers):
    with running(3, servers, train_until_error, name, "worker", signal.SIGKILL) as job:
        assert_error_names(job, [0, 2], "rank 1 .*has died")
        assert [job.status(process) for process in (job.workers[0], *job.servers)] == [0, 1][: 1 + servers]


def die_before_the_store_is_made():
    if paceline.init().rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    kvstore.create("dist_sync")


def test_a_worker_that_no_server_has_seen_is_missed_too():
    with running(2, 1, die_before_the_store_is_made) as job:
        assert job.outcome(0).type in ("PeerLostError", "RuntimeError")  # The second if it was still in init().


def compute_while_holding_the_gil():
    kv, weights = training_store()
    if kv.rank == 1:
        ctypes.PyDLL(None).sleep(peer_timeout_seconds() + 8)
    kv.pushpull("w", torch.ones_like(weights), out=weights)
    return weights.unique().tolist()


def receive_a_failure_and_its_consequence_at_once():
    kv, _ = training_store()
    client, blocked, unblock = job_client(), threading.Event(), threading.Event()
    if kv.rank == 0:
        barrier = client.barrier("barrier")
        client.connection.submit([Call(0, {"op": "hello"}, (), lambda *_: (blocked.set(), unblock.wait(60)), print)])
        blocked.wait(60)
    dist.barrier()
    if kv.rank == 1:
        client.close("the true cause.")
    dist.barrier()
    unblock.set()
    return str(barrier.exception(60)) if kv.rank == 0 else None


def test_the_error_gives_the_reason_why_a_worker_left():
    with running(2, 1, receive_a_failure_and_its_consequence_at_once) as job:
        assert job.outcome(0) == "rank 0 lost its connection to the job: the true cause."


def lose_a_server_with_calls_unsent():
    client, taken, failed = job_client(), [], SimpleQueue()

    def make_call(number):
        taken.append(number)
        return Call(0, {"op": "hello"}, [np.zeros(2**18, np.uint8)], print, lambda _: failed.put(number))

    os.kill(server_pids()[0], signal.SIGSTOP)
    client.connection.submit(map(make_call, range(100)))
    time.sleep(0.5)
    taken_while_stopped = len(taken)
    os.kill(server_pids()[0], signal.SIGKILL)
    return taken_while_stopped, sorted(failed.get(timeout=60) for _ in range(100))


def test_calls_are_made_only_as_they_are_sent_and_the_unsent_ones_fail_too():
    with running(1, 1, lose_a_server_with_calls_unsent) as job:
        taken, failed = job.outcome(0)
    assert taken <= 5 and failed == list(range(100))


def wait_for_each_other():
    kv, weights = training_store()
    kv.pushpull("w", weights) if kv.rank else kv.barrier()


@pytest.mark.slow
def test_an_unresponsive_peer_is_an_error_within_30_seconds_but_a_long_computation_is_not():
    # These share a test because each spends its time asleep.
    with ExitStack() as jobs:
        frozen_server = jobs.enter_context(running(2, 1, train_until_error, "dist_sync", "server", signal.SIGSTOP))
        frozen_worker = jobs.enter_context(running(2, 1, train_until_error, "dist_sync", "worker", signal.SIGSTOP))
        busy = jobs.enter_context(running(2, 0, compute_while_holding_the_gil))
        deadlocked = jobs.enter_context(running(2, 0, wait_for_each_other))
        assert_error_names(frozen_server, [0, 1], "server 0 at .* cut off")
        assert_error_names(frozen_worker, [0], "rank 1 has died, or has been cut off")
        assert [busy.outcome(0), busy.outcome(1)] == [[-2], [-2]]
        for rank in range(2):
            assert (
                "rank 0 waits for the others in barrier; rank 1 waits for key 'w'" in deadlocked.outcome(rank).message
            )


def push_until_unplugged(network):
    network.enter(int(os.environ["RANK"]))
    kv, weights = kvstore.create("dist_sync"), torch.zeros(2**22)
    kv.init("large", weights)
    network.set_rate(kv.rank, "8mbit")
    kv.barrier()
    large = kv.pushpull("large", weights, async_op=True)
    if kv.rank == 1:
        network.cut(1)
    began = time.monotonic()
    with pytest.raises(PacelineError) as caught:
        large.wait()
    return str(caught.value), time.monotonic() - began


@pytest.mark.cluster
def test_a_cable_pulled_in_the_middle_of_a_message_is_an_error_within_30_seconds():
    with (
        emulated_network(2) as network,
        running(2, 0, push_until_unplugged, network, env=network.job_variables()) as job,
    ):
        assert_error_names(job, [0, 1], "cut off")


def push_through_an_outage(network):
    network.enter(int(os.environ["RANK"]))
    kv, weights = training_store(size=2**21)
    kv.barrier()
    if kv.rank == 1:
        network.cut(1)
        threading.Timer(30, network.mend, [1]).start()  # For longer than it takes to suspect a deadlock.
    for _ in range(2):
        kv.pushpull("w", torch.ones_like(weights), out=weights)
    return weights.unique().tolist()


@pytest.mark.cluster
def test_an_outage_within_the_timeout_is_neither_a_loss_nor_a_deadlock():
    with emulated_network(2) as network:
        variables = network.job_variables() | {"PACELINE_OUTAGE_TIMEOUT": "60"}
        assert on_workers(2, 0, push_through_an_outage, network, env=variables) == [[-4], [-4]]


def outlast_rank_0():
    kv, weights = training_store()
    for _ in range(4):
        kv.push("w", torch.ones_like(weights))
    if kv.rank == 0:
        return
    with pytest.raises(RuntimeError):  # ends once rank 0 is on its way out
        dist.barrier()
    kv.pull("w", out=weights)
    assert weights.eq(-8).all()
    with pytest.raises(PacelineError, match="waiting for the other workers, but rank 0 has left"):
        kv.barrier()
    with pytest.raises(PacelineError, match="waiting for the sum 's', but rank 0 has left"):
        job_client().sum("s", 1, weights, position=1, contributors=2).result()
    with pytest.raises(PacelineError, match="pushes of key 'w', but rank 0 has left"):
        kv.pushpull("w", weights)


def test_a_worker_that_has_finished_still_serves_its_keys_but_nobody_waits_for_it():
    on_workers(2, 0, outlast_rank_0)


def test_a_worker_with_another_secret_gets_a_clear_error():
    with running(2, 1, training_store, worker_variables={1: {"PACELINE_SECRET": "wrong"}}) as job:
        assert "rank 1 and server 0 have different values of PACELINE_SECRET" in job.outcome(1).message


def handshake(endpoint, name=None, token=None):
    """Whether the server lets in a socket with these credentials, whose first request would end the job."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as intruder:
        intruder.linger = 0
        if name:
            intruder.plain_username, intruder.plain_password = name.encode(), token.encode()
        with intruder.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as monitor:
            intruder.connect(endpoint)
            intruder.send(bytes(8) + b'{"op": "leave", "id": 0, "failure": "an intruder got in"}')
            return recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED


def is_disconnected(endpoint, data):
    with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2])), timeout=20) as intruder:
        with suppress(ConnectionError):
            intruder.sendall(data)
            while intruder.recv(4096):
                pass
        return True


def train_among_intruders():
    kv, weights = training_store()
    client = job_client()
    _, endpoint, used_token = client.connection._servers[0]
    assert not handshake(endpoint)
    assert not handshake(endpoint, "0/1", used_token)
    assert not handshake(endpoint, "1/2", make_token("wrong", "", 1, 2))
    assert not handshake(endpoint, "\N{SNOWMAN}", "x")
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"PLAIN".ljust(52, b"\0")
    assert is_disconnected(endpoint, b"GET / HTTP/1.1\r\n\r\n")
    assert is_disconnected(endpoint, greeting + b"\x06" + (MAX_FRAME_BYTES + 1).to_bytes(8) + bytes(1000))

    push = {"op": "push", "store": 0, "slice": 0, "pull": False, "after": 1, "num_update": 0}
    for header, payloads in [({"op": "dance"}, []), ({"op": "pull"}, []), (push, []), (push, [zmq.Frame(b"abc")])]:
        with pytest.raises(PacelineError, match="server 0 refused"):
            client.request(0, header, payloads).result()
    kv.pushpull("w", torch.ones_like(weights), out=weights)
    assert weights.eq(-1).all()


def test_intruders_junk_and_oversized_messages_are_refused_and_training_goes_on():
    on_workers(1, 1, train_among_intruders)


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def run_ahead():
    kv, weights = training_store(size=2**18)
    kv.pushpull("w", weights)
    before, ones = peak_megabytes(server_pids()[0]), torch.ones_like(weights)
    for leader in range(2):
        for _ in range(60 if kv.rank == leader else 0):
            kv.push("w", ones)
            kv.pull("w", out=weights, async_op=True)
        kv.barrier()
    kv.pull("w", out=weights)
    assert weights.eq(-120).all()
    return peak_megabytes(server_pids()[0]) - before


def test_a_worker_60_megabytes_ahead_does_not_fill_a_server():
    assert max(on_workers(2, 1, run_ahead)) < 20


def run_without_using_servers():
    paceline.init()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.wait([announcement_key(0)])
    dist.barrier()


def test_a_server_that_nobody_needs_ends_with_the_job():
    on_workers(2, 1, run_without_using_servers)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"PACELINE_SECRET": ""}, "needs PACELINE_SECRET"),
        ({"PACELINE_SERVER_RANK": "2"}, "below PACELINE_SERVERS"),
        ({"MASTER_PORT": "http"}, "MASTER_PORT must be a non-negative integer"),
    ],
)
def test_serve_names_a_wrong_variable(monkeypatch, changes, message):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "PACELINE_SERVERS": "2", "PACELINE_SERVER_RANK": "0"}
    for name, value in (job | {"PACELINE_SECRET": "s"} | changes).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        serve()
