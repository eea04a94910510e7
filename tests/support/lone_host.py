"""One process plays the last host of a job. The others seem to say whatever it says, and nothing is sent."""

from unittest import mock

import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)

import paceline
from paceline import _torch
from paceline.comm import communicator, watchdog
from paceline.comm.groups import CollectiveGroup
from paceline.runtime import collectives, rendezvous


class _Echo(CollectiveGroup):
    def start_all_gather(self, own):
        everyone = super().start_all_gather(own)
        everyone.tensor.copy_(own)
        return everyone


def play_the_last_host(world_size):
    """For a process of its own. The engine takes torch's fake process group, which sends nothing, for NCCL's."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=world_size - 1, world_size=world_size)
    world, hosts = dist.group.WORLD, tuple((rank,) for rank in range(world_size))
    for owner, name, stand_in in [
        (communicator, "has_nccl", lambda *_: True),
        (communicator.Communicator, "_meet_peers", lambda self: (hosts, 1, {self.everyone: world})),
        (communicator.Communicator, "_gather_through_store", lambda _self, _key, own: [own]),
        (communicator.Communicator, "_open_gloo_group", lambda *_: _Echo(world)),
        (watchdog.StepWatchdog, "_watch", lambda _: None),
        (_torch, "timeout_of", lambda *_: None),
        (_torch, "count_collectives", lambda: 0),
        (collectives, "require_same", lambda *_, **__: None),
        (rendezvous, "choose_gloo_interface", lambda *_: None),
        (paceline.runtime.job, "init", lambda *_: None),
    ]:
        mock.patch.object(owner, name, stand_in).start()
