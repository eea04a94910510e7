"""Finds what limited a run's speed, and says so in one sentence that ends with what would help."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from statistics import fmean, median_high, median_low
from typing import Literal, NamedTuple

from paceline.codecs import BYTES_PER_VALUE, MILDEST_FIRST
from paceline.plan.buckets import link_load
from paceline.plan.choice import describe_cost
from paceline.recording import RankRecord, Step
from paceline.report.training_run import Metrics

_WARM_UP_STEPS = 4  # in which kernels are chosen and the engine tunes its channels
MIN_STEPS = 3
_KERNEL_TICK_SECONDS = 0.004
_SLOW_LINK_RATIO = 3
# Each is a share of the step.
NOTABLE_SHARE = 0.1
_NOTABLE_SCATTER_SHARE = 0.2
_SATURATED_SHARE = 0.85

_FASTER_LOADING = "raise --data-nthreads, or pack smaller images with `paceline pack --resize`"
_LOGGED_PARTS = ("data", "forward", "backward", "network", "update")

Cause = Literal["none", "unknown", "loader", "worker", "scatter", "link", "exchanges", "network", "overlap", "one host"]


class Straggler(NamedTuple):
    record: RankRecord
    seconds: float
    usual_seconds: float  # of the other ranks


class Breakdown:
    """Where a step's time goes on each rank. Times are means over the steps that every rank has recorded."""

    def __init__(self, records: list[RankRecord]) -> None:
        self.records = records
        self.steps = _choose_steps(records)  # for each step, every rank's times
        self._sees_data = any(step.data for record in records for step in record.steps)
        self._sees_forward = any(step.forward for record in records for step in record.steps)

    @property
    def infers_loading(self) -> bool:
        """Unless a loop marks its loading, all that is known of it is the time before forward begins."""
        return self._sees_forward and not self._sees_data

    @property
    def exchanges(self) -> int:
        """For one update, in a usual step. A step that a `GradScaler` skips adds its exchange to the next."""
        return median_low(ranks[0].exchanges for ranks in self.steps)

    def loading(self, step: Step) -> float:
        return step.other if self.infers_loading else step.data

    def work(self, step: Step) -> float:
        return step.seconds - step.network - self.loading(step)

    def mean(self, of: Callable[[Step], float], across_ranks: Callable[[Iterable[float]], float] = fmean) -> float:
        return fmean(across_ranks(map(of, ranks)) for ranks in self.steps)

    def by_rank(self, of: Callable[[Step], float]) -> list[float]:
        return [fmean(map(of, steps)) for steps in zip(*self.steps, strict=True)]

    def slowest(self, at: Callable[[Step], float]) -> Straggler:
        seconds = self.by_rank(at)
        position = seconds.index(max(seconds))
        others = seconds[:position] + seconds[position + 1 :]
        return Straggler(self.records[position], seconds[position], median_low(others or seconds))


def format_rank(record: RankRecord) -> str:
    return f"rank {record.rank} on {record.host}"


def _choose_steps(records: list[RankRecord]) -> list[list[Step]]:
    by_number = [{step.number: step for step in record.steps if step.seconds > 0} for record in records]
    numbers = sorted(set.intersection(*map(set, by_number))) if records else []
    common = [[steps[number] for steps in by_number] for number in numbers]
    started = [ranks for ranks in common if ranks[0].number > records[0].first_step + 1]
    warm = [ranks for ranks in started if ranks[0].number > records[0].first_step + _WARM_UP_STEPS]
    # Ranks that do not pause would seem to wait for the network.
    plain = [ranks for ranks in warm if not any(step.pause for step in ranks)]
    return next((steps for steps in (plain, warm) if len(steps) >= MIN_STEPS), started)


class LinkRate(NamedTuple):
    owner: str
    address: str
    bits_per_second: float
    """The rate of the host's fastest connection while it had data in flight, which one slow peer does not lower."""


def measure_links(records: list[RankRecord]) -> list[LinkRate]:
    """The rate of each host's link, slowest first."""
    owners = {flow.source: format_rank(record) for record in reversed(records) for flow in record.flows}
    rates: defaultdict[str, float] = defaultdict(float)
    for record in records:
        for flow in record.flows:
            if flow.destination in owners or record.servers:
                rate = 8 * flow.sent_bytes / max(flow.busy_seconds, _KERNEL_TICK_SECONDS)
                for address in flow.source, flow.destination:
                    rates[address] = max(rates[address], rate)
    links = [LinkRate(owners.get(address, "a server"), address, rate) for address, rate in rates.items() if rate > 0]
    return sorted(links, key=lambda link: link.bits_per_second)


def find_slow_link(links: list[LinkRate]) -> tuple[LinkRate, float] | None:
    """A link that is much slower than the median, and by what factor. With two hosts, the links look alike."""
    if not links:
        return None
    slowness = median_high(link.bits_per_second for link in links) / links[0].bits_per_second
    return (links[0], slowness) if slowness >= _SLOW_LINK_RATIO else None


class Diagnosis(NamedTuple):
    cause: Cause
    sentence: str


def diagnose(breakdown: Breakdown, logged: list[Metrics]) -> Diagnosis:
    if len(breakdown.steps) < MIN_STEPS:
        return _diagnose_log(logged) or Diagnosis(
            "unknown", "Too few steps were timed to say what holds this job up: let it run for longer."
        )
    return _diagnose_gpus(breakdown, logged) if breakdown.records[0].device == "cuda" else _diagnose_ranks(breakdown)


def _diagnose_ranks(breakdown: Breakdown) -> Diagnosis:
    step_seconds, worker = breakdown.mean(attrgetter("seconds")), breakdown.slowest(breakdown.work)
    in_lockstep = breakdown.records[0].updater != "asynchronous store"
    # In lockstep, the rank that comes last to an exchange waits for the network alone, and any rank holds up all.
    if in_lockstep:
        network, loader = breakdown.mean(attrgetter("network"), min), breakdown.mean(breakdown.loading, max)
    else:
        network, loader = breakdown.mean(attrgetter("network")), breakdown.mean(breakdown.loading)
    straggler = worker.seconds - worker.usual_seconds if in_lockstep else 0.0
    scatter = breakdown.mean(breakdown.work, max) - worker.seconds if in_lockstep else 0.0

    worst = max(network, loader, straggler, NOTABLE_SHARE * step_seconds)
    # While the link is saturated, fixing anything else would only lengthen the wait for the network.
    if network == worst or (network >= NOTABLE_SHARE * step_seconds and _is_link_saturated(breakdown)):
        return _diagnose_network(breakdown, network)
    if loader == worst:
        return _diagnose_loader(breakdown, loader / step_seconds)
    if straggler == worst:
        return Diagnosis(
            "worker",
            f"One slow worker holds up the job, as {format_rank(worker.record)} computes for "
            f"{format_ms(worker.seconds)} a step where the others need {format_ms(worker.usual_seconds)}: "
            f"find what else runs there, or {_balance_advice(worker.record)}.",
        )
    if scatter >= _NOTABLE_SCATTER_SHARE * step_seconds:
        return Diagnosis(
            "scatter",
            f"A different rank is late in each step, which costs {scatter / step_seconds:.0%} of it: give the ranks "
            "batches of equal cost, and cores of their own with OMP_NUM_THREADS.",
        )
    computing = breakdown.mean(breakdown.work) / step_seconds
    return Diagnosis(
        "none",
        f"Nothing holds this job up, as the ranks spend {computing:.0%} of a step computing: to go faster, add workers "
        "with -n.",
    )


def _diagnose_gpus(breakdown: Breakdown, logged: list[Metrics]) -> Diagnosis:
    """Uses only what was timed on the GPUs: the communication, and the parts of a step in a recipe's log."""
    if _is_link_saturated(breakdown):
        return _diagnose_network(breakdown, waited_seconds=None)
    if (diagnosis := _diagnose_log(logged)) and diagnosis.cause == "loader":
        return diagnosis
    # A collective lasts until every rank has joined it, so the rank that comes last spends the least time in them.
    late = breakdown.slowest(lambda step: -step.wire)
    share = (late.seconds - late.usual_seconds) / breakdown.mean(attrgetter("seconds"))
    if share >= _NOTABLE_SCATTER_SHARE and late.record.updater == "engine":
        return Diagnosis(
            "worker",
            f"One slow worker seems to hold up the job, as the others spend {share:.0%} more of a step in the exchange "
            f"than {format_rank(late.record)}: find what else runs there, or {_balance_advice(late.record)}.",
        )
    return Diagnosis(
        "unknown",
        "The network is not saturated, and the hosts cannot see what else their GPUs wait for: compare the speed with "
        "that of one worker, under -n 1.",
    )


def _balance_advice(record: RankRecord) -> str:
    return f"give it a smaller share with {'--balance' if _is_recipe(record) else 'paceline.data.BalancedSampler'}"


def _diagnose_log(logged: list[Metrics]) -> Diagnosis | None:
    """A log has only the means over all ranks. Its first line is skipped, because it includes the start-up."""
    seconds = {part: sum(line.get(f"{part}_seconds", 0) for line in logged[1:] or logged) for part in _LOGGED_PARTS}
    if (total := sum(seconds.values())) <= 0:
        return None
    data, network = seconds["data"] / total, seconds["network"] / total
    if data >= max(network, NOTABLE_SHARE):
        return Diagnosis(
            "loader", f"The loader is too slow, as waiting for data takes {data:.0%} of a step: {_FASTER_LOADING}."
        )
    if network >= NOTABLE_SHARE:
        return Diagnosis(
            "unknown",
            f"The ranks wait for the network or for each other for {network:.0%} of a step, and too little was "
            "recorded to say which: check the links with `paceline doctor`.",
        )
    return Diagnosis(
        "none", "The log shows no notable wait for data or the network: to go faster, add workers with -n."
    )


def _is_link_saturated(breakdown: Breakdown) -> bool:
    return breakdown.mean(attrgetter("wire"), min) >= _SATURATED_SHARE * breakdown.mean(attrgetter("seconds"))


def _diagnose_loader(breakdown: Breakdown, share: float) -> Diagnosis:
    slowest = breakdown.slowest(breakdown.loading)
    whose = (
        f"The loader of {format_rank(slowest.record)}" if slowest.seconds > 2 * slowest.usual_seconds else "The loader"
    )
    advice = _FASTER_LOADING if _is_recipe(slowest.record) else "raise the DataLoader's num_workers"
    if breakdown.infers_loading:
        finding = f"or other code before forward is too slow, as it takes {share:.0%} of a step"
    else:
        finding = f"is too slow, as waiting for data takes {share:.0%} of a step"
    return Diagnosis("loader", f"{whose} {finding}: {advice}.")


def _diagnose_network(breakdown: Breakdown, waited_seconds: float | None) -> Diagnosis:
    records, step_seconds = breakdown.records, breakdown.mean(attrgetter("seconds"))
    first, links = records[0], measure_links(records)
    # The key-value store does not time its communication.
    wire_seconds = breakdown.mean(attrgetter("wire"), min) or step_seconds
    if waited_seconds is None:
        finding, overload = f"the network is busy for {min(wire_seconds / step_seconds, 1):.0%} of a step", None
    else:
        finding = f"even the last rank waits for the exchange for {waited_seconds / step_seconds:.0%} of a step"
        overload = wire_seconds / max(step_seconds - waited_seconds, 1e-6)

    if slow := find_slow_link(links):
        link, slowness = slow
        return Diagnosis(
            "link",
            f"One slow link holds up the job, as that of {link.owner} ({link.address}) is {slowness:,.0f} times slower "
            "than the others: check it with `paceline doctor`, or leave that host out of the hostfile.",
        )
    if breakdown.exchanges > 1:
        return Diagnosis(
            "exchanges",
            f"Gradients are exchanged {breakdown.exchanges} times for each update, and {finding}: run all but the last "
            "backward of a step under `model.no_sync()`, which gives the same gradients with one exchange.",
        )
    if not links and not first.servers and len({record.host for record in records}) == 1:
        return Diagnosis(
            "one host",
            f"The steps are too short for their exchange, as {finding}, though all share one host: "
            f"{_exchange_less_often(first)}.",
        )
    if overload is not None and overload < 1:
        return Diagnosis(
            "overlap",
            f"The exchange would fit behind the computation but is not hidden, as {finding}: follow any warning "
            f"about overlap in the log, or {_send_less(records, 2)}.",
        )
    return Diagnosis("network", f"The network is saturated, as {finding}: {_send_less(records, overload)}.")


def _send_less(records: list[RankRecord], overload: float | None) -> str:
    """The remedies that round no gradient, and only then a codec."""
    first = records[0]
    # Containers may share a host's name, but not its address.
    hosts = max(len({record.host for record in records}), len({flow.source for each in records for flow in each.flows}))
    exact = []
    if hosts > 1 and (saving := 1 - link_load(hosts, hosts) / link_load(hosts, first.servers)) >= NOTABLE_SHARE:
        exact.append(f"run {hosts} servers on spare hosts with -s, which saves {saving:.0%} of the traffic")
    has_factors = any(span.kind == "factors" for timeline in first.timelines for span in timeline.spans)
    if not (has_factors or _is_recipe(first)):
        exact.append("pass factors=True if wide Linear layers hold most of the weights")
    exact.append(_exchange_less_often(first, math.ceil(max(overload or 0, 2))))
    if codec := _choose_codec(first, overload):
        advice = f"use --compression {codec}" if _is_recipe(first) else f'pass compression="{codec}"'
        advice += "" if _is_recipe(first) else f" (with --replace-ddp, --compression {codec})"
        cost = (describe_cost(codec) if first.updater == "engine" else "") or ", which is lossy"
        return f"{', or '.join(exact)}; failing that, {advice}{cost}"
    return ", or ".join(exact)


def _choose_codec(record: RankRecord, overload: float | None) -> str | None:
    """The mildest codec that shrinks the traffic `overload` times, or else the strongest, unless that is in use."""
    sizes = {name: BYTES_PER_VALUE.get(name, 4.0) for name in MILDEST_FIRST}
    present = BYTES_PER_VALUE.get(record.compression, 4.0)
    if not (smaller := [name for name, size in sizes.items() if size < present]):
        return None
    if record.updater != "engine":
        return "2bit" if "2bit" in smaller else None  # The key-value store has no other.
    if overload is None:
        return "auto"
    return next((name for name in smaller if present / sizes[name] >= overload), smaller[-1])


def _exchange_less_often(record: RankRecord, times: int | None = None) -> str:
    if _is_recipe(record):
        return f"make --batch-size {times} times as large" if times else "raise --batch-size"
    return f"accumulate {f'{times} times as many' if times else 'more'} batches for each update under `model.no_sync()`"


def _is_recipe(record: RankRecord) -> bool:
    return record.planned_steps is not None


def format_ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.01 else 1}f} ms"
