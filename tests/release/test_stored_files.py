"""What users stored with release 0.1.0 opens whole, and training continues from it as it did then."""

import csv
import json
import tarfile
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch

from paceline.bench import results
from paceline.report.training_run import read_training_run
from tests.recipes.runs import each, metrics, on_hosts, paceline, succeeded, weights
from tests.release import loops
from tests.release.make_fixtures import ARCHIVE, TRAIN
from tests.server.jobs import on_workers


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """The working folder holds what the release stored."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def expected(name):
    return safetensors.torch.load_file(f"expected/{name}.safetensors")


def test_a_recipes_run_resumes_to_the_same_weights(stored):
    first_epoch = Path("run/metrics.jsonl").read_text()
    (endings,) = on_hosts([stored], each, f"{TRAIN} --resume --num-epochs 2 --out run")
    succeeded(*endings)
    torch.testing.assert_close(weights("run"), expected("resumed-model"), rtol=1e-4, atol=1e-5)
    assert Path("run/metrics.jsonl").read_text().startswith(first_epoch)
    assert [line["step"] for line in metrics("run", "train")] == [1, 2, 3, 4, 5, 6]


def test_a_recipes_run_predicts_and_evaluates_the_same(stored):
    commands = "predict run image.jpg", "predict run/model.safetensors image.jpg", "evaluate run"
    ((*predictions, evaluation),) = on_hosts([stored], each, *commands)
    for prediction in predictions:
        assert succeeded(prediction) == Path("expected/predict.txt").read_text()
    (validation,) = metrics("run", "validation")
    assert f"accuracy={validation['accuracy']:.6f}" in succeeded(evaluation)


def test_a_recipes_run_is_reported():
    succeeded(paceline("report run --trace trace.json"))
    assert "What is missing" not in Path("run/report.html").read_text()
    assert "backward" in {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}


def test_a_recording_of_format_1_is_read_whole():
    stored = [json.loads(line) for line in Path("run/recording.jsonl").read_text().splitlines()]
    assert {line["format_version"] for line in stored} == {1}
    for line, record in zip(stored, read_training_run(Path("run")).records, strict=True):
        expected = line | {"steps": [[*step, 1] for step in line["steps"]], "run_id": None}
        assert json.loads(json.dumps(vars(record))) == expected


def resume_loops(folder):
    # Only the checkpoint can bring back the weights and the random states of seed 0.
    return loops.compressed(folder, seed=9), loops.distributed_store(f"{folder}-store", seed=9)


@pytest.mark.parametrize(("name", "servers"), [("workers", 0), ("servers", 1)])
def test_checkpoints_with_residuals_and_factors_continue_bit_for_bit(stored, name, servers):
    saved = next(Path(name).glob("*/rank-0.json")).read_text()
    assert '["factor_rows", {"type": "dict", "items": [["wide.weight", 1' in saved
    assert ("replica0.servers.0." in saved) == bool(servers)
    for model, store in on_workers(2, servers, resume_loops, stored / name):
        torch.testing.assert_close(model, expected(name), rtol=0, atol=0)
        torch.testing.assert_close(store, expected(f"{name}-store"), rtol=0, atol=0)


def test_optimizer_states_bring_back_the_moments_the_counts_and_the_settings():
    torch.testing.assert_close(loops.resume_from_optimizer_states("adam.states"), expected("adam"))


def test_optimizer_states_are_still_written_with_the_same_metadata():
    loops.save_optimizer_states("new.states")
    new, old = (safetensors.safe_open(file, "pt").metadata() for file in ("new.states", "adam.states"))
    assert new == old


def test_a_benchmarks_results_are_read_whole_and_reported():
    stored = json.loads(Path("bench/results.json").read_text())
    assert {"format": 1, **json.loads(results.read_run(Path("bench")).model_dump_json())} == stored
    succeeded(paceline("report bench"))
    assert "AMD EPYC" in Path("bench/report.html").read_text()


def test_a_baseline_gates_a_run_and_takes_another():
    Path("later").mkdir()
    for factor in Path("bench").glob("*_factor.txt"):
        Path("later", factor.name).write_text("[0.5]\n" if "test_acc" in factor.name else factor.read_text())
    succeeded(paceline("kpi check bench baseline"))
    assert paceline("kpi check later baseline --out table.csv").status == 1
    with Path("table.csv").open(encoding="utf-8-sig") as table:
        assert Counter(line["outcome"] for line in csv.DictReader(table)) == {"same": 16, "worse": 1}

    (first,) = json.loads(Path("baseline/baseline.json").read_text())["runs"]
    succeeded(paceline("kpi accept later baseline --add"))
    assert json.loads(Path("baseline/baseline.json").read_text())["runs"][:-1] == [first]
