"""The report's reasoning, on made-up recordings whose answers are known, and the page that shows it."""

import base64
import json
import random
import re
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from html.parser import HTMLParser
from itertools import pairwise

import pytest

from paceline.bench import results
from paceline.recording import MAX_STEPS, PARTS, Flow, RankRecord, Step, StepEnd, StepSampler, Timeline, training_track
from paceline.report.diagnosis import Breakdown, diagnose
from paceline.report.training_run import choose_timeline
from paceline.telemetry import Span

NAME = """_<script>alert("$x^$")</script>&amp;'名"""
TRAIN = [{"event": "train", "step": step, "loss": 1 / step, "samples_per_second": 90} for step in (10, 20, 30)]
LOG = [*TRAIN, {"event": "validation", "epoch": 0, "step": 30, "examples": 9, "map": 0.5}]


def job(data=0.001, work=0.1, wire=0.05, network=0.0, slow_link=None, ranks=3, exchanges=1, **facts):
    """`data` and `work` may be functions of rank and step. Every rank waits for the last, and then for `network`."""

    def of(seconds, rank, step):
        return seconds(rank, step) if callable(seconds) else seconds

    def step(rank, number):
        own = [of(data, other, number) + of(work, other, number) for other in range(ranks)]
        late, third = max(own) - own[rank], of(work, rank, number) / 3
        return Step(number, 0, network + late, of(data, rank, number), 0, 2 * third, third, 0, wire + late, exchanges)

    def flow(rank):
        ends = rank, (rank + 1) % ranks
        return Flow(*(f"10.0.0.{end}" for end in ends), 10**8, 10 if slow_link in ends else 1)

    facts = {"last_step": 30, "planned_steps": 30, "state": "ended"} | facts
    records = [RankRecord(rank, ranks, f"node{rank}", "cpu", flows=[flow(rank)]) for rank in range(ranks)]
    return [replace(each, **{"steps": [step(each.rank, n) for n in range(1, 31)], **facts}) for each in records]


def slow_rank(seconds, usual=0.1):
    return lambda rank, step: seconds if rank == 1 else usual


def saturated(times, **facts):
    return job(wire=0.1 * times, network=0.1 * (times - 1), **facts)


DIAGNOSES = {
    "healthy": (job(), "none", "99% of a step computing"),
    "a full wire that is hidden": (job(wire=0.1), "none", "add workers"),
    "a slow link that is hidden": (job(slow_link=1), "none", "add workers"),
    "a slow start": (job(data=lambda rank, step: 9 if step < 4 else 0.001), "none", "add workers"),
    "alone": (job(ranks=1, wire=0), "none", "add workers"),
    "all loaders": (job(data=0.1), "loader", "The loader is too slow, as waiting for data takes 50% of a step: raise"),
    "one loader": (job(data=slow_rank(0.3, usual=0)), "loader", "rank 1 on node1"),
    "loaders that stall in cycle": (job(data=lambda rank, step: 0.1 * (step % 3 == rank)), "loader", "--data-nthreads"),
    "one worker": (job(work=slow_rank(0.3)), "worker", "rank 1 on node1 computes for 300 ms"),
    "one worker of a recipe": (job(work=slow_rank(0.3)), "worker", "a smaller share with --balance"),
    "one worker of a loop": (job(work=slow_rank(0.3), planned_steps=None), "worker", "BalancedSampler"),
    "one GPU": (job(work=slow_rank(0.3), device="cuda"), "worker", "than rank 1 on node1: find what else"),
    "one of two workers": (job(work=slow_rank(0.3), ranks=2), "worker", "the others need 100 ms"),
    "workers in cycle": (job(work=lambda rank, step: 0.1 + 0.1 * (step % 3 == rank)), "scatter", "different rank"),
    "one link": (saturated(4, slow_link=2), "link", "rank 2 on node2 (10.0.0.2) is 10 times slower"),
    "one of two links": (saturated(3, slow_link=1, ranks=2), "network", "--compression int8"),
    "a little saturated": (saturated(1.5), "network", "--compression bf16"),
    "very saturated": (saturated(14), "network", "--compression 2bit, which is lossy (in our tests"),
    "extremely saturated": (saturated(30), "network", "--compression lowrank"),
    "saturated in spite of a codec": (saturated(1.5, compression="int8"), "network", "--compression int4"),
    "no codec is left": (saturated(2.5, compression="lowrank"), "network", "--batch-size 3 times as large"),
    "saturated in a loop of one's own": (saturated(3, planned_steps=None), "network", 'pass compression="int8"'),
    "saturated on the store": (job(wire=0, network=0.1, updater="store"), "network", "--compression 2bit"),
    "a loader behind a full wire": (job(data=0.3, wire=0.5, network=0.1), "network", "saturated"),
    "four exchanges for an update": (saturated(3, exchanges=4), "exchanges", "exchanged 4 times for each update"),
    "two exchanges on GPUs": (job(wire=0.1, device="cuda", exchanges=2), "exchanges", "model.no_sync()"),
    "two exchanges that are hidden": (job(exchanges=2), "none", "add workers"),
    "no overlap": (job(wire=0.05, network=0.05), "overlap", "is not hidden"),
    "one host": (saturated(3, flows=[], host="only"), "one host", "raise --batch-size"),
    "saturated GPUs": (job(wire=0.1, device="cuda"), "network", "--compression auto"),
    "GPUs whose hosts run ahead": (job(data=0.1, device="cuda"), "unknown", "cannot see"),
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(command):
    return partial(command, "report")


def write(folder, records=(), log=()):
    folder.mkdir(exist_ok=True)
    for name, lines in ("recording.jsonl", map(vars, records)), ("metrics.jsonl", log):
        if text := "".join(json.dumps(line) + "\n" for line in lines):
            (folder / name).write_text(text)
    return folder


def timeline(step=8, wall_seconds=0.0, early_seconds=0.0, layer="fc"):
    """Of a rank that ends its backward `early_seconds` before the last does."""
    spans = [
        Span("backward", "", "MainThread", -0.06, 0.0),
        Span("backward layer", layer, "MainThread", -0.06, 0.0),
        Span("report", "", "paceline report 0", 0.0, early_seconds + 0.002),
        Span("exchange", layer, "paceline exchange 1", -0.01, early_seconds + 0.01),
        Span("backward", "", "MainThread", early_seconds + 0.04, early_seconds + 0.1),
    ]
    return Timeline(step, wall_seconds, spans)


@pytest.mark.parametrize(("records", "cause", "words"), DIAGNOSES.values(), ids=DIAGNOSES)
def test_the_verdict_is_one_sentence_with_the_cause_and_a_fix(records, cause, words):
    diagnosis = diagnose(Breakdown(records), [])
    assert diagnosis.cause == cause, diagnosis
    assert words in diagnosis.sentence
    assert (diagnosis.sentence.count(". "), diagnosis.sentence.count(": ")) == (0, 1)


@pytest.mark.parametrize(
    ("records", "remedies"),
    [
        (saturated(2.5), ["3 servers on spare hosts with -s, which saves 25%", "--batch-size 3", "--compression int8"]),
        (saturated(2.5, servers=3), ["--batch-size 3", "--compression int8"]),
        (saturated(2.5, ranks=2, planned_steps=None), ["factors=True", "3 times as many", 'compression="int8"']),
        (saturated(2.5, ranks=2, compression="lowrank"), ["--batch-size 3"]),
    ],
)
def test_a_lossy_codec_is_advised_only_after_the_exact_remedies(records, remedies):
    advice = re.split(", or |; failing that, ", diagnose(Breakdown(records), []).sentence.partition(": ")[2])
    assert all(words in remedy for words, remedy in zip(remedies, advice, strict=True)), advice


def test_a_closures_forward_and_backward_do_not_count_as_updating():
    spans = [Span(kind, "", "main", *times) for kind, *times in [("step", 0, 9), ("forward", 1, 3), ("backward", 3, 7)]]
    assert [span.kind for span in training_track(spans)] == ["update", "forward", "backward", "update"]


@pytest.mark.parametrize("clock_error_seconds", [0, 0.02, -0.02, 3600])
def test_ranks_share_one_clock_whatever_their_hosts_say(clock_error_seconds):
    late, early = job(ranks=2)
    late.timelines = [timeline(wall_seconds=1000)]
    early.timelines = [timeline(wall_seconds=1000 - 0.05 + clock_error_seconds, early_seconds=0.05)]
    merged = choose_timeline([late, early], usual_step_seconds=0.1)
    assert [merged.spans[rank][0].end_seconds for rank in (0, 1)] == pytest.approx([0, -0.05])


def test_each_moment_of_the_training_thread_belongs_to_the_first_part_that_covers_it():
    chance = random.Random(0)
    for _ in range(200):
        spans = [Span(chance.choice(PARTS), "", "main", *sorted(chance.sample(range(20), 2))) for _ in range(6)]
        track = training_track([*spans, Span("update", "", "paceline update 0", 0, 20)])
        assert all(earlier.end_seconds <= later.start_seconds for earlier, later in pairwise(track))
        for moment in range(20):
            covering, found = (
                {span.kind for span in some if span.start_seconds <= moment < span.end_seconds}
                for some in (spans, track)
            )
            assert found == set(sorted(covering, key=PARTS.index)[:1])


def test_a_long_run_keeps_a_bounded_and_fair_sample():
    sampler, seconds = StepSampler(StepEnd(0, 0.0)), 0.0
    for step in range(1, 20_001):
        stall_seconds = 4.0 * (step % 4 == 0)
        sampler.add([Span("data", "", "main", seconds, seconds + stall_seconds)])
        seconds += stall_seconds + 1
        sampler.end_step(StepEnd(step, seconds))
    sampler.finish()
    assert MAX_STEPS / 3 < len(sampler.steps) <= MAX_STEPS
    assert sampler.steps[0].number < 500 < 19_500 < sampler.steps[-1].number
    assert sum(step.data for step in sampler.steps) / len(sampler.steps) == pytest.approx(1, rel=0.15)
    assert {step.other for step in sampler.steps} == {1}
    assert [each.step for each in sampler.timelines] == [4096, 8192, 16384]


def test_the_page_is_self_contained_and_names_stay_text(tmp_path, report):
    records = job(work=slow_rank(0.3), host=NAME, timelines=[timeline(layer=NAME)])
    folder = write(tmp_path / NAME.replace("/", ""), records, [*TRAIN, LOG[-1] | {NAME: 0.5}])
    status, output = report(folder, "--trace", tmp_path / "trace.json")
    assert (status, output.startswith("One slow worker")) == (0, True), output
    page = Page(folder / "report.html")
    assert "script" not in page.tags
    for words in f"rank 1 on {NAME}", f"validation {NAME}", "Mean average precision", "Timeline of step 8":
        assert words in page.text
    (download,) = [link for link in page.links if not link.startswith("#")]
    trace = base64.b64decode(download.removeprefix("data:application/json;base64,"))
    assert trace == (tmp_path / "trace.json").read_bytes()
    slices = [event for event in json.loads(trace)["traceEvents"] if event.get("cat") == "exchange"]
    assert [(event["pid"], event["name"], event["dur"]) for event in slices] == [(n, NAME, 20_000) for n in (1, 2, 3)]


def test_a_log_cut_short_is_still_drawn_and_judged(tmp_path, report):
    write(tmp_path, log=[line | {"data_seconds": 0.3, "forward_seconds": 0.1, "lr": float("nan")} for line in TRAIN])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('\n{"event": "train", "st')
    status, output = report(tmp_path, "--out", tmp_path / "pages")
    assert status == 0
    for words in "data takes 75%", "Line 5 of metrics.jsonl is cut short", "no validation", "no recording.jsonl":
        assert words in output
        assert words in Page(tmp_path / "pages" / "report.html").text


GAPS = {
    "There is no recording from ranks 1, 2": job()[:1],
    "still running, or was killed. Its recording was last written after step 30 of 90": job(
        state="running", planned_steps=90
    ),
    "The recording ends after step 20 of 30": job(last_step=20),
    "recording.jsonl is left out, because it is damaged": job(steps=[["one"]]),
    "Too few steps": job(steps=job()[0].steps[:1]),
    "There is no timeline": job(),
}


@pytest.mark.parametrize(("words", "records"), GAPS.items(), ids=GAPS)
def test_what_is_missing_is_said(tmp_path, report, words, records):
    status, output = report(write(tmp_path, records, LOG[:1] + LOG[2:3]))
    assert status == 0
    assert words in output


def test_what_cannot_be_reported_is_refused_and_nothing_is_overwritten(tmp_path, report):
    run = write(tmp_path / "run", log=LOG)
    refusals = {
        "is not a folder": [tmp_path / "absent"],
        "set PACELINE_RECORD": [tmp_path],
        "has format 3": [write(tmp_path / "newer", job(format_version=3))],
        "must be an .html file": [run, "--out", run / "metrics.jsonl"],
        "must be a .json file": [run, "--trace", run / "metrics.jsonl"],
        "no timeline to export": [run, "--trace", run / "trace.json"],
    }
    for words, arguments in refusals.items():
        status, output = report(*arguments)
        assert (status, words in output) == (2, True), output
    assert [path.name for path in run.iterdir()] == ["metrics.jsonl"]


def test_a_bench_run_gets_scaling_plots_with_predictions_labelled(tmp_path, report):
    case = {"model": NAME, "link": "1gbit", "servers": 0}
    facts = case | {"shape": "some", "emulated_bits_per_second": 1e9, "arithmetic": "replayed"}
    rows = [
        results.Row(**facts, engine=engine, workers=workers, samples={"speed": [9.0], "scaling": [best - workers / 50]})
        for engine, best in {"ddp": 0.4, "paceline": 0.5, "paceline+int8": 1.0}.items()
        for workers in (2, 4)
    ]
    rows.append(results.Row(**facts, engine="ddp+fp16", workers=2, error="rank 1 died"))
    figures = {"predicted_step_ms": 1, "predicted_speed": 20, "predicted_scaling": 0.4}
    run = results.Run(
        suite=NAME,
        started=datetime.now(UTC),
        state="unfinished",
        launched_from=results.Machine(processor=NAME, cores=2, memory_bytes=2**30, versions={}),
        rows=rows,
        predictions=[results.Prediction(**case, **figures, engine="paceline", workers=n) for n in (8, 256)],
    )
    results.write_run(tmp_path, run)
    status, output = report(tmp_path)
    assert status == 0
    assert "4 workers over 1gbit links reaches 42% of perfect scaling: use paceline+int8, which reaches 92%." in output
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert page.text.count("paceline, predicted") == 2
    for words in "unfinished", "rank 1 died", "1gbit, emulated", f"The computation of {NAME} is replayed":
        assert words in page.text
