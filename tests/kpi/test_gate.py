"""The gate: on Paddle's real files, on made-up ones, and by simulation."""

import csv
import json
import math
import os
import random
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import fmean

import pytest

from paceline.bench import results
from paceline.bench.results import kpi_name
from paceline.bench.suite import Rule
from paceline.kpi.comparison import FALSE_ALARM_RATE, _t_quantile, compare, default_rule, find_rule
from tests.support import needs

SPEED = Rule(better="higher", threshold=0.01)
STEADY = [100, 101, 99]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def kpis():
    return needs.shared("data/ce_kpis")


@pytest.fixture
def check(command):
    """Returns the status, each KPI's line of the table, and the output."""

    def run(*words):
        status, output = command("kpi", "check", *words, "--out", "table.csv")
        with Path("table.csv").open(encoding="utf-8-sig") as table:
            return status, {line["name"]: line for line in csv.DictReader(table)}, output

    return run


def write(folder, state=None, hours_ago=0, **samples):
    """With a `state`, the folder is a bench run's."""
    if state:
        machine = results.Machine(processor="some", cores=2, memory_bytes=2**30, versions={})
        started = datetime.now(UTC) - timedelta(hours=hours_ago)
        results.write_run(Path(folder), results.Run(suite="s", started=started, state=state, launched_from=machine))
    for name, values in samples.items():
        results.write_kpi(Path(folder), name, values)
    return folder


def age(path, hours):
    os.utime(path, (time.time() - 3600 * hours,) * 2)


def outcomes(table):
    return {name: line["outcome"] for name, line in table.items()}


def test_two_of_paddles_six_cluster_kpis_miss_their_threshold(kpis, check):
    Path("suite.toml").write_text('[kpis]\n"*" = { threshold = 0.01 }')
    task = kpis / "vgg16_aws_dist"
    status, table, output = check(task, task, "--suite", "suite.toml", "--max-age", "inf")
    failing = {name: round(100 * float(line["change"]), 2) for name, line in table.items() if line["fails"] == "True"}
    assert (status, len(table)) == (1, 6)
    assert failing == {"train_speed_vgg_16_4_4_4": -8.81, "speedup_vgg_16_4_4_4": -8.47}
    assert output.count("too few samples to measure noise") == 6


def test_skip_head_gives_paddles_values(kpis, check):
    Path("suite.toml").write_text('[kpis]\n"*" = { skip_head = 2 }')
    status, table, _ = check(kpis / "mnist/latest_kpis", kpis / "mnist", "--suite", "suite.toml")
    expected = {"test_acc": 0.987133, "train_acc": 0.991028, "train_cost": 0.031005, "train_duration": 43.449965}
    assert (status, {name: round(float(line["baseline"]), 6) for name, line in table.items()}) == (0, expected)


def test_every_file_of_paddles_is_read_and_written_back(kpis):
    paths = list(kpis.rglob("*_factor.txt"))
    assert len(paths) == 25
    for path in paths:
        results.write_kpi(Path(), "copy", samples := results.read_kpi(path))
        assert str(results.read_kpi(Path("copy_factor.txt"))) == str(samples)
        assert all(len(json.loads(line)) == 1 for line in Path("copy_factor.txt").read_text().splitlines())


def test_of_the_odd_files_only_nan_fails(kpis, check, command):
    status, table, _ = check(kpis / "odd", kpis / "odd")
    assert (status, outcomes(table)) == (1, {"bare": "same", "nan": "not a number", "nested": "same", "zero": "same"})
    assert float(table["nested"]["value"]) == pytest.approx(2.60101, abs=1e-5)
    status, output = command("kpi", "accept", kpis / "odd", "new")
    assert (status, "nan holds nan" in output, Path("new").exists()) == (1, True, False)


def test_paddles_history_raises_no_alarm_where_its_threshold_raised_many(kpis):
    with (kpis / "vgg16_aws_dist/history.csv").open() as file:
        history = list(csv.DictReader(file))
    alarms = paddles_alarms = 0
    for name in "train_speed_vgg_16_4_4_4", "train_speed_vgg_16_7_8_7":
        speeds = list(dict.fromkeys(float(line[name]) for line in history))
        for index, speed in enumerate(speeds):
            others = speeds[:index] + speeds[index + 1 :]
            alarms += compare(name, [speed], [[other] for other in others], SPEED, FALSE_ALARM_RATE / 6).fails
            paddles_alarms += speed < 0.99 * fmean(others)
    assert (alarms, paddles_alarms > 10) == (0, True)


@pytest.mark.parametrize(("kpi_count", "samples"), [(1, 2), (1, 3), (1, 12), (10, 12)])
def test_at_most_one_check_in_twenty_is_a_false_alarm(kpi_count, samples):
    generator = random.Random(0)
    alarms = [
        any(simulate(generator, 0, samples, FALSE_ALARM_RATE / kpi_count) for _ in range(kpi_count)) for _ in range(600)
    ]
    assert fmean(alarms) <= 0.05


@pytest.mark.parametrize("kpi_count", [1, 50])
def test_a_quarter_lost_is_found_in_twelve_noisy_samples(kpi_count):
    generator = random.Random(0)
    assert fmean(simulate(generator, 0.25, 12, FALSE_ALARM_RATE / kpi_count) for _ in range(1000)) >= 0.95


def simulate(generator, loss, samples, probability):
    run, baseline = ([generator.gauss(mean, 10) for _ in range(samples)] for mean in (100 * (1 - loss), 100))
    return compare("speed", run, [baseline], SPEED, probability).fails


@pytest.mark.parametrize(
    ("probability", "degrees", "t"), [(0.025, 1, 12.706), (0.025, 22, 2.074), (0.0005, 5, 6.869), (1e-6, 1000, 4.782)]
)
def test_students_t_is_that_of_the_tables(probability, degrees, t):
    assert _t_quantile(probability, degrees) == pytest.approx(t, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "before", "after", "outcome"),
    [
        ("speed", STEADY, [96, 97, 98], "same"),
        ("speed", STEADY, [80, 81, 79], "worse"),
        ("speed", STEADY, [120, 121, 119], "better"),
        ("speed", STEADY, [80], "worse"),
        ("speed", [100, 130, 70], [90, 120, 60], "unclear"),
        ("speed", [100], [95], "same"),
        ("train_cost", STEADY, [120, 121, 119], "worse"),
        ("train_cost", [-10], [-5], "worse"),
        ("train_cost", [0], [0.001], "worse"),
        ("accuracy", [0], [0.5], "better"),
        ("accuracy", [0.9, 0.9], [0.88, 0.88], "worse"),
        ("mystery", STEADY, [120, 121, 119], "worse"),
        ("speed", STEADY, [100, math.nan], "not a number"),
        ("speed", STEADY, [math.inf], "not a number"),
        ("speed", STEADY, [], "not a number"),
        ("speed", [math.nan], STEADY, "not a number"),
    ],
)
def test_a_kpi_fails_beyond_both_its_threshold_and_its_noise(check, name, before, after, outcome):
    status, table, _ = check(write("run", **{name: after}), write("base", **{name: before}))
    assert (status, outcomes(table)) == (int(outcome in ("worse", "not a number")), {name: outcome})


@pytest.mark.parametrize(
    ("better", "names"),
    [
        ("higher", "cifar10_128_train_acc samples_per_second images/s Top1 mAP speedup_vgg_16_4_4_4 versus_ddp f1"),
        ("lower", "flowers_64_gpu_memory train_duration time_to_accuracy top5_error step_seconds sent_bytes val/loss"),
        (None, "bare accel"),
    ],
)
def test_a_name_gives_the_direction_whatever_the_model_is_called(better, names):
    assert {default_rule(kpi_name(name, "speed_loss")).better for name in names.split()} == {better}


def test_each_setting_is_that_of_the_first_pattern_with_it():
    rules = {"Speed": Rule(gate=True), "*.ddp": Rule(threshold=0.3), "*": Rule(gate=False, threshold=0.2)}
    assert find_rule("speed.m.ddp", rules) == Rule(better="higher", threshold=0.3, gate=True)
    assert find_rule("step_seconds.m.paceline", rules) == Rule(better="lower", threshold=0.2, gate=False)


def test_a_kpi_that_does_not_gate_may_be_worse_but_not_missing(check):
    write("base", speed=STEADY, accuracy=[1])
    Path("base/suite.toml").write_text("[kpis]\nspeed = { gate = false }\nspede = { gate = false }")
    status, table, output = check(write("run", speed=[10], accuracy=[1], loss=[1]), "base")
    assert (status, outcomes(table)) == (0, {"speed": "worse", "accuracy": "same", "loss": "new"})
    assert "no KPI matches 'spede'" in output
    status, table, _ = check(write("other", accuracy=[1]), "base")
    assert (status, table["speed"]["outcome"]) == (1, "missing")


@pytest.mark.parametrize(("state", "hours"), [(None, 2), ("complete", 0.1)])
def test_a_file_that_the_run_did_not_rewrite_is_stale(check, command, state, hours):
    write("base", speed=STEADY, accuracy=[1])
    write("run", state, speed=STEADY, accuracy=[1])
    age("run/speed_factor.txt", hours)
    status, table, _ = check("run", "base")
    assert (status, outcomes(table)) == (1, {"speed": "stale", "accuracy": "same"})
    assert command("kpi", "accept", "run", "base")[0] == 1


def test_a_run_is_stale_if_older_than_its_baseline_or_than_is_allowed(check, command):
    assert command("kpi", "accept", write("newer", "complete", 3, speed=STEADY), "base")[0] == 0
    write("older", "complete", 4, speed=STEADY)
    cases = "newer base", "older base", "newer base --max-age 1", "older base --max-age 5"
    assert [check(*words.split())[0] for words in cases] == [0, 1, 1, 0]


def test_an_unfinished_run_fails_whatever_its_figures(check, command):
    status, _, output = check(write("run", "unfinished", speed=STEADY), write("base", speed=STEADY))
    assert (status, "the run is unfinished" in output) == (1, True)
    assert command("kpi", "accept", "run", "base")[0] == 1


def test_added_runs_show_the_scatter_that_repeats_hide(check, command):
    write("base", speed=[99.9, 100.1])
    write("run", speed=[84.9, 85, 85.1])
    assert check("run", "base")[0] == 1
    for number, level in enumerate([110, 90, 105]):
        earlier = write(f"earlier{number}", "complete", speed=[level + step / 100 for step in range(12)])
        assert command("kpi", "accept", "--add", earlier, "base")[0] == 0
    status, table, _ = check("run", "base")
    assert (status, outcomes(table), len(results.read_kpi(Path("base/speed_factor.txt")))) == (
        0,
        {"speed": "unclear"},
        38,
    )
    assert "already has this run" in command("kpi", "accept", "--add", earlier, "base")[1]
    assert command("kpi", "accept", earlier, "base")[0] == 0
    assert check("run", "base")[0] == 1


def test_accepting_keeps_what_the_run_lacks_and_never_overwrites_a_run(command):
    status, output = command("kpi", "accept", write("run", "complete", speed=[2]), write("base", speed=[1], loss=[3]))
    assert (status, "the run lacks loss_factor.txt" in output) == (0, True)
    assert {name: results.read_kpi(path) for name, path in results.find_kpis(Path("base")).items()} == {
        "loss": [3],
        "speed": [2],
    }
    assert command("kpi", "accept", "base", "run", "--max-age", "inf")[0] == 2


@pytest.mark.parametrize("text", ["[1]\n[2.5]", "\ufeff[1]\r\n\r\n [2.5] \r\n", "1\r2.5e0\r", "[[1]]\n[2, 3]\n\n"])
def test_a_file_reads_the_same_however_it_was_saved(text):
    Path("a_factor.txt").write_bytes(text.encode())
    assert results.read_kpi(Path("a_factor.txt")) == [1, 2.5]


@pytest.mark.parametrize("text", ["speed", "[]", "[true]", '["1"]', "1,5", "[1", '{"a": 1}', "[" * 100_000], ids=len)
def test_a_line_that_is_not_a_record_is_named(command, text):
    write("base", speed=[1])
    Path("base/speed_factor.txt").write_text(f"[1]\n{text}\n")
    status, output = command("kpi", "check", "base", "base")
    assert (status, "speed_factor.txt, line 2" in output) == (2, True)


def test_what_cannot_be_compared_is_bad_input_and_not_a_regression(command):
    write("run", speed=[1])
    write("newer", speed=[1])
    Path("newer/baseline.json").write_text('{"format": 2}')
    refusals = {
        "absent run": "is not a folder",
        "run absent": "Make a baseline",
        "run newer": "has format 2",
        "run run --max-age 0": "must be a positive number",
        "run run --out run/speed_factor.txt": "must be a .csv file",
    }
    for words, message in refusals.items():
        status, output = command("kpi", "check", *words.split())
        assert (status, message in output) == (2, True), output


def test_a_name_stays_text_in_the_table(check):
    name = "=cmd() [red]:smile: " + "x" * 150
    _, table, output = check(write("run", **{name: [1]}), "run")
    assert list(table) == [f"'{name}"]
    assert output.splitlines()[1].startswith(f"{name}  ")
