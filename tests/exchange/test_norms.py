from concurrent.futures import ThreadPoolExecutor

import torch

from paceline.exchange import norms


def measure(values):
    return norms._norm_as_on_a_cpu(values, position=100)


def test_channels_that_measure_at_once_get_the_norms_that_each_would_alone():
    parts = [torch.full((norms.CACHED_VALUES + 1000 * number,), float(number)) for number in range(1, 9)] * 10
    with ThreadPoolExecutor(8) as channels:
        assert list(channels.map(measure, parts)) == list(map(measure, parts))


def test_measuring_allocates_no_copy():
    measure(values := torch.ones(10**6))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        measure(values)
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000
