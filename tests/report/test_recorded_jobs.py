"""Real jobs are recorded, and their collectives name the cause. Each cause is so gross that no load can hide it."""

import copy
import json
import os
import pickle
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import paceline
from paceline import telemetry
from paceline.data.recordio import write_records
from paceline.data.shapes import draw_shapes
from paceline.recording.recorder import Recorder
from paceline.report import describe_training
from paceline.report.training_run import read_training_run
from tests.recipes import runs
from tests.support import hindered
from tests.support.network import emulated_network
from tests.support.ranks import on_ranks, outcomes_on_ranks

RECIPE = "train classify --data-train ../train.rec --data-val ../train.rec --network resnet8 --image-shape 3,8,8"
RECIPE += " --data-nthreads 0 --batch-size 2 --disp-batches 2"


def page_of(folder):
    return describe_training(read_training_run(folder))


def and_close(function, *args):
    """Waits for the recorder's thread, which the exit of a process would give only a few seconds."""
    outcome = function(*args)
    paceline.synchronize()
    recorder = Recorder.current
    for rank in reversed(range(torch.distributed.get_world_size())):
        if recorder and rank == recorder.record.rank:
            recorder.close(failed=False)
            recorder._thread.join()
        torch.distributed.barrier()
    return outcome


def record(folder, ranks, **hindrance):
    on_ranks(ranks, and_close, partial(hindered.train, **hindrance), env={"PACELINE_RECORD": str(folder)})
    return page_of(folder)


@pytest.fixture
def network():
    with emulated_network(3) as network:
        yield network


@pytest.mark.slow
def test_a_slow_loader_is_named_with_its_rank(tmp_path):
    diagnosis = record(tmp_path, 2, steps=7, loading=[0.0, 0.5])["diagnosis"]
    assert diagnosis.cause == "loader"
    assert "rank 1" in diagnosis.sentence
    assert "num_workers" in diagnosis.sentence


@pytest.mark.slow
def test_a_slow_worker_is_named_and_its_timeline_has_layers_slices_and_updates(tmp_path):
    page = record(tmp_path, 3, steps=7, computing=[0.0, 0.0, 0.5])
    assert page["diagnosis"].cause == "worker"
    assert "rank 2" in page["diagnosis"].sentence
    assert (page["straggles"], page["slowest"].record.rank, page["gaps"][1:]) == (True, 2, [])
    events = [event for event in json.loads(page["trace"])["traceEvents"] if event["ph"] == "X"]
    assert {event["name"] for event in events if event["cat"] == "forward layer"} == {"0", "1", "2", "3"}
    backward_names = [event["name"] for event in events if event["cat"] == "backward layer"]
    assert {layer for name in backward_names for layer in name.split(" to ")} >= {"3", "0"}
    kinds = {"forward", "backward", "backward layer", "network", "exchange", "update"}
    assert kinds <= {event["cat"] for event in events}


def test_one_slow_link_is_named(tmp_path, network):
    network.set_rate(1, "50mbit")
    diagnosis = record(tmp_path, 3, steps=7, width=400, network=network)["diagnosis"]
    assert diagnosis.cause == "link"
    assert "rank 1" in diagnosis.sentence
    assert "10.77.0.2" in diagnosis.sentence


def test_a_saturated_network_calls_for_a_codec(tmp_path, network):
    for host in range(3):
        network.set_rate(host, "50mbit")
    diagnosis = record(tmp_path, 3, steps=7, width=400, network=network)["diagnosis"]
    assert diagnosis.cause == "network"
    assert "pass compression=" in diagnosis.sentence


def test_several_exchanges_for_one_update_are_named(tmp_path, network):
    network.set_rate(0, "100mbit")
    page = record(tmp_path, 2, steps=7, width=400, backwards=3, network=network)
    assert (page["diagnosis"].cause, page["exchanges"], page["records"][0].last_step) == ("exchanges", 3, 7)


def steps_of_every_kind():
    """Two models with an optimizer each, whose steps follow the same backward."""
    pairs = [paceline.parallelize(net := nn.Linear(8, 8), torch.optim.SGD(net.parameters(), 0.01)) for _ in range(2)]
    (first, optimizer), (second, other_optimizer) = pairs

    def backward():
        second(first(torch.randn(2, 8))).sum().backward()

    for exchanges in (1, 3, 1, 2):
        with first.no_sync(), second.no_sync():
            backward()
        for _ in range(exchanges - 1):
            backward()
        optimizer.step(backward)
        other_optimizer.step()


def test_a_step_is_an_optimizer_step_however_many_backwards_it_has(tmp_path):
    on_ranks(1, and_close, steps_of_every_kind, env={"PACELINE_RECORD": str(tmp_path)})
    steps = read_training_run(tmp_path).records[0].steps
    assert [(step.number, step.exchanges) for step in steps] == [(1, 1), (2, 3), (3, 1), (4, 2)]


def varied_loop(recording_rank):
    """With accumulation, validation, copies and recomputed activations."""
    if int(os.environ["RANK"]) != recording_rank:
        del os.environ["PACELINE_RECORD"]
    torch.manual_seed(paceline.init("cpu").rank)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(1, 10):
        optimizer.zero_grad()
        with optimizer.no_sync():
            model(torch.randn(2, 8)).sum().backward()
        torch.utils.checkpoint.checkpoint(model, torch.randn(2, 8), use_reentrant=False).sum().backward()
        optimizer.step()
        if step == 6:
            with torch.no_grad():
                model.eval()(torch.randn(2, 8))
            model.train()
    assert b"paceline" not in pickle.dumps(copy.deepcopy(model))
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


@pytest.mark.slow
def test_one_rank_alone_may_record_and_no_weight_changes(tmp_path):
    env = {"PACELINE_RECORD": str(tmp_path)}
    unrecorded = on_ranks(2, varied_loop, None, env=env)
    assert not list(tmp_path.iterdir())
    assert on_ranks(2, and_close, varied_loop, 0, env=env) == unrecorded
    run = read_training_run(tmp_path)
    assert [(step.number, step.pause > 0) for step in run.records[0].steps] == [(n, n == 7) for n in range(1, 10)]
    assert "There is no recording from rank 1, so the diagnosis may miss the cause." in run.gaps


def compiled_loop():
    graphs = []
    model = nn.Linear(8, 8)
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.1))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    for _ in range(9):
        with telemetry.span("data"):
            batch = torch.randn(2, 8)
        compiled(batch).sum().backward()
        optimizer.step()
    return len(graphs)


def test_a_compiled_model_is_not_compiled_again_and_a_loop_may_mark_its_loading(tmp_path):
    assert on_ranks(1, and_close, compiled_loop, env={"PACELINE_RECORD": str(tmp_path)}) == [1]
    run = read_training_run(tmp_path)
    assert all(step.data > 0 for step in run.records[0].steps)
    assert any("torch.compile" in gap for gap in run.gaps)


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    (failure,) = outcomes_on_ranks(1, hindered.train, env={"PACELINE_RECORD": str(tmp_path / "file" / "below")})
    assert failure.type == "InputError"
    assert "Set PACELINE_RECORD to another folder" in failure.message


def train_until_killed(folder):
    def kill_once_written():
        while not (folder / "recording.jsonl").exists() or not (folder / "recording.jsonl").stat().st_size:
            threading.Event().wait(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=kill_once_written, daemon=True).start()
    hindered.train(steps=sys.maxsize, loading=0.02)


def test_a_killed_job_leaves_a_recording(tmp_path):
    with pytest.raises(EOFError):
        on_ranks(1, train_until_killed, tmp_path, env={"PACELINE_RECORD": str(tmp_path)})
    assert any("still running, or was killed" in gap for gap in page_of(tmp_path)["gaps"])


def run_recipe(rank, flags, failing_step=None):
    def fail(step):
        if step == failing_step:
            raise paceline.errors.PacelineError("injected")

    # A loaded machine could keep a rank, or the recorder's thread, for longer than a job would wait.
    sys.modules[Recorder.__module__]._FINAL_WAIT_SECONDS = 60
    return runs.paceline(f"{RECIPE} {flags}", at_step=fail)


@pytest.mark.slow
def test_a_recipe_reports_every_rank_from_private_disks_after_a_crash_and_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records(Path("train.rec"), draw_shapes(24, seed=0))
    flags = "--num-epochs 3 --resume"
    assert [ending.status for ending in runs.on_hosts("ab", run_recipe, flags, 8)] == [1, 1]
    assert "The run is unfinished: it failed or was stopped after step 8 of 18." in page_of(Path("a/run"))["gaps"]

    runs.succeeded(*runs.on_hosts("ab", run_recipe, flags))
    page = page_of(Path("a/run"))
    assert page["gaps"] == ["The run was resumed after step 6. The earlier steps are only in the curves."]
    assert [chart.title for chart in page["charts"]] == ["Loss", "Accuracy", "Speed"]
    assert all(len(seconds) == 2 for seconds in page["parts"].values())
    assert all(min(page["parts"][part]) > 0 for part in ("data", "forward", "backward", "update"))
    assert all({"training", "layers"} < lanes.keys() for lanes in page["tracks"].values())
    assert not Path("b/run/recording.jsonl").exists()


@pytest.mark.parametrize("flags", ["--update-on-kvstore", "--kv-store dist_async"])
def test_a_recipe_on_the_store_is_recorded_too(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    write_records(Path("train.rec"), draw_shapes(24, seed=0))
    runs.succeeded(*runs.on_hosts("a", run_recipe, f"--num-epochs 1 {flags}"))
    page = page_of(Path("a/run"))
    assert page["gaps"] == ["The timeline has no slices or updates, since the key-value store does not record them."]
    assert [list(lanes) for lanes in page["tracks"].values()] == [["training", "layers"]]
