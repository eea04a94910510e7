"""Stand-ins for CUDA's streams, events and graphs, with which paceline takes the CPU for a GPU."""

import threading
import time
from collections import Counter, defaultdict
from unittest import mock

import torch

from paceline._torch import patches
from paceline.comm import streams
from tests.support.fake_graph import FakeGraph

DEVICE = torch.device("cpu")


class Event:
    def __init__(self, cuda, enable_timing=False):
        self.cuda, self.is_timed, self.has_passed = cuda, enable_timing, False

    def query(self):
        self.cuda.calls["queries"] += 1
        return self.has_passed or self.seconds <= self.cuda.passed_seconds

    def synchronize(self):
        self.cuda.calls["host waits"] += 1
        self.has_passed = True
        self.cuda.catch_up()

    def elapsed_time(self, later):
        assert self.is_timed and later.is_timed, "CUDA compares only events that were made with enable_timing"
        return 1000 * (later.seconds - self.seconds)


class Stream:
    device = DEVICE

    def __init__(self, cuda):
        self.cuda = cuda
        patches.cuda_streams.add(self)

    def record_event(self, event):
        self.cuda.calls["timed events" if event.is_timed else "events"] += 1
        event.seconds = time.perf_counter()
        return event

    def wait_event(self, event):
        self.cuda.calls["stream waits"] += 1

    def wait_stream(self, other):
        self.wait_event(other.record_event(self.cuda.Event()))

    def synchronize(self):
        self.record_event(self.cuda.Event()).synchronize()


class _Current(threading.local):
    stream = None
    has_device = False


class _Using:
    def __init__(self, current, stream):
        self.current, self.stream = current, stream

    def __enter__(self):
        self.before, self.current.stream = self.current.stream, self.stream

    def __exit__(self, *_exception):
        self.current.stream = self.before


class FakeCuda:
    """In place of `torch.cuda`. Its GPU lags: events pass only when the host waits, or at `catch_up`."""

    stream_class, event_class = Stream, Event
    CUDAGraph = FakeGraph
    total_memory = 80 * 2**30

    def __init__(self):
        self.default_generators = defaultdict(mock.Mock)
        self.calls = Counter()
        self.passed_seconds = 0.0
        self.default_stream = self.Stream()
        self._current = _Current()
        self._current.has_device = True

    def install(self):
        mock.patch.object(streams, "cuda_for", lambda device: None if device is None else self).start()
        return self

    def catch_up(self):
        self.passed_seconds = time.perf_counter()

    def Stream(self, device=DEVICE, priority=0):
        return self.stream_class(self)

    def Event(self, enable_timing=False):
        return self.event_class(self, enable_timing)

    def current_stream(self, device=None):
        return self._current.stream or self.default_stream

    def stream(self, stream):
        assert self._current.has_device, "this thread has not set its device, and would open a context on GPU 0"
        return _Using(self._current, stream)

    def set_device(self, device):
        self._current.has_device = True

    def get_device_properties(self, device):
        return self

    def graph_pool_handle(self):
        return None

    def empty_cache(self):
        pass

    def is_current_stream_capturing(self):
        return False
