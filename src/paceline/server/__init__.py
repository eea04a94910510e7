"""The parameter server, which both `parallelize` and the key-value store use.

This module starts servers and connects workers to them. Each server announces itself in the job's rendezvous store.
"""

import gc
import ipaddress
import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from paceline import _torch, log
from paceline.errors import InputError, PacelineError, PeerLostError
from paceline.runtime import interfaces, process, sitehook
from paceline.runtime.job import Job, init
from paceline.runtime.process import at_exit, uncaught_exception
from paceline.runtime.ranks import parse_integer, server_count
from paceline.runtime.scheduling import schedule_as_batch
from paceline.runtime.store_gate import SECRET_VARIABLE
from paceline.server.client import Client, ServerAddress
from paceline.server.server import Server, make_token, sign, token_hash
from paceline.server.wire import endpoint, peer_timeout_seconds

_START_SECONDS = 100  # beyond the time for which a peer may be silent
_WORKER_HINT_SECONDS, _SERVER_HINT_SECONDS = 20, 60
_EXIT_PRIORITY = -10  # The engine's exit callback has a higher priority, because it still needs the client.

_client_lock = threading.Lock()
_client: Client | None = None


class Announcement(NamedTuple):
    host: str
    port: int
    challenge: str
    signature: str = ""

    @property
    def endpoint(self) -> str:
        """The endpoint with a numeric address, which is how ZeroMQ names a connection that it has lost."""
        return endpoint(str(socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0][4][0]), self.port)

    def signed(self, secret: str) -> "Announcement":
        """Add a signature, so that workers send gradients only to a server that knows the secret."""
        return self._replace(signature=sign(secret, "server", self.host, self.port, self.challenge))

    def encode(self) -> str:
        return json.dumps(self)

    @staticmethod
    def decode(text: bytes) -> "Announcement":
        return Announcement(*json.loads(text))


def announcement_key(server: int) -> str:
    return f"paceline/server/{server}"


def _open_server(name: str, master_host: str) -> tuple[Server, Announcement]:
    """Start listening on a free port of the address from which this host reaches `master_host`."""
    master_address, own_address = interfaces.route_to(master_host)
    listening = announced = own_address
    is_host_name = master_host not in (master_address, "localhost", "0.0.0.0", "::")
    if is_host_name and ipaddress.ip_address(own_address).is_loopback:
        # Debian resolves a host's own name to a loopback address, although other hosts reach it by that name.
        # Gloo then needs GLOO_SOCKET_IFNAME to cross hosts. If that is not set, the job may still span hosts with NCCL.
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        if named := interfaces.addresses().get(interface):
            listening = announced = named
        else:
            listening, announced = "::" if ":" in own_address else "0.0.0.0", master_host
    server = Server(name, listening)
    return server, Announcement(announced, server.port, secrets.token_hex(16))


def _require_variable(name: str) -> str:
    if not os.environ.get(name):
        raise InputError(f"a job with servers needs {name} in every process. `paceline launch -s` sets it.")
    return os.environ[name]


def _master_address() -> tuple[str, int]:
    return _require_variable("MASTER_ADDR"), parse_integer("MASTER_PORT", _require_variable("MASTER_PORT"))


def job_client() -> Client:
    """This worker's client, created on first use. In a job without servers, all workers must make that first call."""
    global _client
    with _client_lock:
        if _client is None:
            job = init()
            _client = _join_servers(job) if server_count() else _join_workers(job)
        return _client


def _join_servers(job: Job) -> Client:
    secret, (host, port) = _require_variable(SECRET_VARIABLE), _master_address()
    if job.rank == 0:
        # This shares the store that `init` opened, or opens it in a job of one worker.
        store = next(dist.rendezvous("env://", rank=0, world_size=1))[0]
    else:
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=_START_SECONDS + peer_timeout_seconds()))
    servers = []
    for index in range(server_count()):
        announcement = _await_announcement(store, index, job.rank)
        _check_signature(announcement, secret, f"server {index}", job.rank)
        token = make_token(secret, announcement.challenge, job.rank, job.world_size)
        servers.append(ServerAddress(f"server {index}", announcement.endpoint, token))
    client = Client(job.rank, job.world_size, servers)
    at_exit(lambda: _leave(client, None, store), priority=_EXIT_PRIORITY)
    return client


def _await_announcement(store: dist.Store, index: int, rank: int) -> Announcement:
    began, hinted = time.monotonic(), False
    try:
        while not store.check([announcement_key(index)]):
            waited = time.monotonic() - began
            if waited > _START_SECONDS + peer_timeout_seconds():
                raise PacelineError(
                    f"rank {rank} waited {waited:.0f} s, but server {index} of {server_count()} has not started. "
                    "Use `paceline launch -s`, or run `paceline serve` once for each PACELINE_SERVER_RANK."
                )
            if waited > _WORKER_HINT_SECONDS and not hinted:
                log.warning(f"rank {rank} is waiting for server {index} to start.")
                hinted = True
            time.sleep(0.05)
        return Announcement.decode(store.get(announcement_key(index)))
    except dist.DistError as error:
        raise PeerLostError(f"rank {rank} lost its connection to the job: rank 0 has exited. {error}") from error


def _join_workers(job: Job) -> Client:
    """Start a server thread in every worker, and connect to all of them.

    Each worker publishes the hashes of its tokens in the rendezvous store. A job without a shared secret therefore
    works too: each worker generates its own, and access to the store proves that it belongs to the job.
    """
    shared_secret = os.environ.get(SECRET_VARIABLE)
    secret, ranks = shared_secret or secrets.token_hex(32), range(job.world_size)
    master_host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    server, own = _open_server(_server_name(job.rank), master_host if job.world_size > 1 else "127.0.0.1")
    store = _torch.default_store()

    store.set(announcement_key(job.rank), own.signed(secret).encode())
    wait_for_workers()
    announcements = [Announcement.decode(text) for text in store.multi_get([announcement_key(rank) for rank in ranks])]
    for rank in ranks if shared_secret else ():
        _check_signature(announcements[rank], secret, _server_name(rank), job.rank)
    tokens = [make_token(secret, other.challenge, job.rank, job.world_size) for other in announcements]

    store.multi_set(
        [f"paceline/token-hash/{job.rank}/{rank}" for rank in ranks], [token_hash(token) for token in tokens]
    )
    wait_for_workers()
    if shared_secret:
        hashes = [token_hash(make_token(secret, own.challenge, rank, job.world_size)) for rank in ranks]
    else:
        hashes = [
            digest.decode() for digest in store.multi_get([f"paceline/token-hash/{rank}/{job.rank}" for rank in ranks])
        ]

    def serve() -> None:
        schedule_as_batch()
        with suppress(PacelineError):  # The worker's client raises the same error.
            server.run(lambda rank, world_size: hashes[rank] if world_size == job.world_size else "")

    thread = threading.Thread(target=serve, name="paceline server", daemon=True)
    thread.start()
    servers = [ServerAddress(_server_name(rank), announcements[rank].endpoint, tokens[rank]) for rank in ranks]
    client = Client(job.rank, job.world_size, servers)
    at_exit(lambda: _leave(client, thread, None), priority=_EXIT_PRIORITY)
    return client


def _server_name(rank: int) -> str:
    return f"the server in rank {rank}"


def wait_for_workers() -> None:
    """A barrier that fails if a worker has died before any server knew of it."""
    job = init()
    try:
        arrivals = torch.ones(1, device="cpu" if "gloo" in dist.get_backend_config() else job.device)
        dist.all_reduce(arrivals)
        arrivals.item()  # With NCCL, the host would not wait otherwise.
    except RuntimeError as error:
        raise PeerLostError(f"rank {job.rank} lost its connection to the job in kvstore.create. {error}") from error


def _check_signature(announcement: Announcement, secret: str, name: str, rank: int) -> None:
    if announcement != announcement.signed(secret):
        raise InputError(
            f"rank {rank} and {name} have different values of {SECRET_VARIABLE}. Set the same value in every process."
        )


def _leave(client: Client, own_server: threading.Thread | None, _store_to_keep_open: dist.Store | None) -> None:
    error = uncaught_exception()
    client.close(f"rank {client.rank} ended with {type(error).__name__}." if error else None)
    if own_server is None:
        return
    # Other workers may still need this server. Closing the process group fails any collective that waits for this rank.
    own_server.join(1)
    if own_server.is_alive() and dist.is_initialized():
        dist.destroy_process_group()
    own_server.join()


def serve() -> None:
    """Serve the job that the environment describes, until its workers have left."""
    index = parse_integer("PACELINE_SERVER_RANK", _require_variable("PACELINE_SERVER_RANK"))
    if index >= server_count():
        raise InputError(f"PACELINE_SERVER_RANK must be below PACELINE_SERVERS ({server_count()}), but got {index}.")
    secret, (host, port) = _require_variable(SECRET_VARIABLE), _master_address()
    torch.set_num_threads(1)  # Slices are too small to gain from more threads.
    process.keep_freed_memory()
    gc.freeze()  # A search of torch's objects for garbage would hold up every worker.
    schedule_as_batch()
    _await_rendezvous(host, port, index)
    server, announcement = _open_server(f"server {index}", host)
    text = announcement.signed(secret).encode()
    try:
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=peer_timeout_seconds()))
        rendezvous = socket.create_connection((store.host, store.port))  # It stays idle, and closes when the job ends.
        announced = store.compare_set(announcement_key(index), "", text).decode()
    except (dist.DistError, OSError):
        return  # The workers have finished without needing a server.
    with rendezvous:
        rendezvous.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if announced != text:
            raise InputError(f"this job already has a server {index}. Give each server its own PACELINE_SERVER_RANK.")
        server.run(
            lambda *rank_and_size: token_hash(make_token(secret, announcement.challenge, *rank_and_size)), rendezvous
        )


def _await_rendezvous(host: str, port: int, index: int) -> None:
    """Return once the job's store listens. Rank 0 may start at any time."""
    hint_time = time.monotonic() + _SERVER_HINT_SECONDS
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > hint_time:
                log.warning(f"server {index} is waiting for rank 0 at {host}:{port} ({error}).")
                hint_time += 10 * _SERVER_HINT_SECONDS
            time.sleep(0.1)


sitehook.declare_communication_code(__path__[0])
