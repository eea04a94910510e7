"""Suites that run real jobs."""

import csv
import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.bench import results
from paceline.bench.emulation import emulated_launch_command
from paceline.bench.suite import Link
from tests.launch.runs import User, finish, wait_until
from tests.support import needs
from tests.support.cluster import ssh_cluster

NAME = '=A1/<b>"é.'
SHUFFLENET_BYTES = 4 * 1_366_792


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path)
    yield user
    user.clean_up()


def write_suite(user, settings, shapes="two = { workers = 2 }", **scripts):
    models = "".join(f"{name} = {{ command = {json.dumps(['sh', '-c', text])} }}\n" for name, text in scripts.items())
    (user.folder / "suite.toml").write_text(f"{settings}\n[shapes]\n{shapes}\n[models]\n{models}")
    return "bench", "suite.toml", "--out", "run"


def rows_of(user):
    return results.read_run(user.folder / "run").rows


@pytest.mark.cluster
def test_an_emulated_link_has_the_round_trip_that_it_was_given():
    needs.root()
    needs.programs("ip", "tc")
    program = """
import os, socket, time
if os.environ["RANK"] == "1":
    for _ in range(2):  # The first also asks for the peer's Ethernet address. The closed port answers at once.
        start = time.perf_counter()
        socket.socket().connect_ex(("10.0.0.1", 9))
    print("seconds", time.perf_counter() - start)
"""
    command = emulated_launch_command(Link.parse("9mbit+400ms"), 2, 0, [sys.executable, "-c", program])
    printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert 0.4 <= float(printed.split("seconds")[1]) < 0.8


@pytest.mark.cluster
def test_engines_alternate_on_emulated_links_and_the_run_passes_its_own_gate(user):
    needs.root()
    needs.programs("ip", "tc")
    (user.folder / "suite.toml").write_text(f"""
        links = "2gbit"
        engines = ["ddp", "ddp+fp16", "paceline", "paceline+int8"]
        repeats = 2
        warmup = 1
        steps = 1
        shapes.two = {{ workers = 2, servers = 1 }}
        models.{json.dumps(NAME)} = {{ network = "shufflenet_v2_x0_5", replay_ms = 30 }}
    """)
    result = finish(user.start("bench", "suite.toml", "--out", "run"), 170)
    assert result.returncode == 0, result.stderr
    assert f"{NAME} (replayed arithmetic), two, emulated 2gbit links" in result.stdout
    order = [line.split(", ")[-2] for line in result.stderr.splitlines() if line.endswith("ms per step")]
    assert order[5:] == order[1:5] + order[:1]

    run = results.read_run(user.folder / "run")
    rows = {row.engine: row for row in run.rows}
    sent = {engine: row.mean("sent_bytes") / SHUFFLENET_BYTES for engine, row in rows.items() if engine != "solo"}
    assert sent == pytest.approx({"ddp": 1, "ddp+fp16": 1 / 2, "paceline": 1, "paceline+int8": 1 / 4}, rel=0.05)
    ours, solo, ddp = (rows[engine].samples for engine in ("paceline", "solo", "ddp"))
    assert min(solo["step_seconds"]) >= 0.03
    assert ours["speedup"] == pytest.approx([ours["speed"][n] / solo["speed"][n] for n in (0, 1)])
    assert ours["versus_ddp"] == pytest.approx([ours["speed"][n] / ddp["speed"][n] for n in (0, 1)])
    assert min(ours["memory_bytes"]) > 2 * SHUFFLENET_BYTES
    larger = [(line.workers, line.servers) for line in run.predictions if line.engine == "paceline"]
    assert larger == [(2**n, 2**n // 2) for n in range(3, 9)]
    with (user.folder / "run/results.csv").open(encoding="utf-8-sig") as file:
        line = next(csv.DictReader(file))
    assert (line["model"], line["arithmetic"], "torch 2" in line["versions"]) == (f"'{NAME}", "replayed", True)
    for arguments in "kpi accept run base", "kpi check run base", "report run":
        assert user.run(*arguments.split()).returncode == 0
    assert not user.processes()


@pytest.mark.slow
def test_real_arithmetic_gives_ddps_accuracy_and_factors_save_bytes(user):
    (user.folder / "suite.toml").write_text("""
        engines = ["ddp", "ddp+powersgd", "paceline+factors+update_in_backward"]
        repeats = 1
        warmup = 2
        steps = 1
        shapes.two = { workers = 2 }
        models.shufflenet_v2_x0_5 = { batch = 16, size = 8, accuracy_steps = 2 }
    """)
    result = finish(user.start("bench", "suite.toml", "--out", "run"), 170)
    assert result.returncode == 0, result.stderr
    _, ddp, powersgd, ours = rows_of(user)
    assert (ours.arithmetic, ours.link, ours.predicted_step_ms) == ("real", "real", None)
    assert ours.mean("accuracy") == pytest.approx(ddp.mean("accuracy"), abs=0.02)
    assert powersgd.mean("sent_bytes") < ours.mean("sent_bytes") < ddp.mean("sent_bytes") / 2


@pytest.mark.cluster
def test_a_scripts_metrics_are_averaged_over_ranks_and_repeated_through_ssh(tmp_path):
    with ssh_cluster(2, tmp_path / "cluster") as cluster:
        user = User(tmp_path, cluster)
        mine = 'echo "**metrics_data: speed = 1$RANK, hosts = $(hostname | tail -c 2)"; '
        mine += 'echo "**metrics_data: speed = 3" >&2'
        result = user.run(*write_suite(user, "repeats = 2", mine=mine), *cluster.flags())
    assert result.returncode == 0, result.stderr
    assert rows_of(user)[0].samples == {"speed": [6.75, 6.75], "hosts": [0.5, 0.5]}
    assert (user.folder / "run/speed.mine.two.real.script_factor.txt").read_text() == "[6.75]\n[6.75]\n"


@pytest.mark.slow
def test_a_crashed_run_is_never_checked_on_the_files_of_the_last(user):
    printing = 'echo "**metrics_data: speed = 5"'
    assert user.run(*write_suite(user, "repeats = 1", mine=printing)).returncode == 0
    assert user.run("kpi", "accept", "run", "base").returncode == 0
    scripts = {"mine": f"{printing}; {printing}x; exit 3", "silent": "true", "odd": f"{printing},5", "good": printing}
    assert user.run(*write_suite(user, "repeats = 1", "one = { workers = 1 }", **scripts)).returncode == 1
    errors = [row.error or "" for row in rows_of(user)]
    assert all(map(str.__contains__, errors, ["status 3", "printed no metrics", "not `name = number`"])), errors
    assert list(results.find_kpis(user.folder / "run")) == ["speed.good.one.real.script"]
    assert list(results.find_kpis(user.folder / "run/earlier/1")) == ["speed.mine.two.real.script"]
    check = user.run("kpi", "check", "run", "base")
    assert (check.returncode, "FAILS: missing" in check.stdout, "status 3" in check.stdout) == (1, True, True)
    assert "is not a benchmark run" in user.run("bench", "suite.toml", "--out", "base").stderr


@pytest.mark.parametrize(("second_host", "together"), [("b", True), ("a", False)])
def test_shapes_run_at_the_same_time_unless_they_share_a_host(user, second_host, together):
    ssh = user.folder / "ssh"  # Every host is this machine.
    ssh.write_text('#!/bin/sh\nfor last; do :; done; exec sh -c "$last"')
    ssh.chmod(0o755)
    shapes = ""
    for number, host in enumerate(["a", second_host]):
        (user.folder / f"hosts{number}").write_text(f"{host}.invalid\n")
        shapes += f'{number} = {{ workers = 1, launch = "-H hosts{number}" }}\n'
    meet = 'until [ "$(ls here.* | wc -l)" = 2 ]; do sleep 0.1; done' if together else "sleep 1"
    script = f'touch here.$$; {meet}; echo "**metrics_data: company = $(ls here.* | wc -l)"'
    result = user.run(*write_suite(user, "repeats = 1\nat_once = 2", shapes, mine=script), "--ssh-command", ssh)
    assert result.returncode == 0, result.stderr
    assert [row.mean("company") for row in rows_of(user)] == [1 + together, 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.cluster
def test_nothing_outlives_a_suite_that_is_stopped(user, number):
    needs.root()
    needs.programs("ip", "tc")
    bench = user.start(*write_suite(user, 'links = "1gbit"', mine="touch begun; sleep 600"))
    wait_until((user.folder / "begun").exists, 120)
    bench.send_signal(number)
    result = finish(bench)
    assert number == signal.SIGKILL or (result.returncode, "the suite was stopped" in result.stderr) == (1, True)
    wait_until(lambda: not user.processes(), 60)
    assert results.read_run(user.folder / "run").state == "unfinished"


def test_the_example_builds_runs_and_gates(user):
    """Docker and paceline are stand-ins that note their arguments."""
    for name in "docker", "paceline", "git":
        (user.folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> calls; echo tag; [ "$2" != check ]')
        (user.folder / name).chmod(0o755)
    (user.folder / "base").mkdir()
    example = Path(__file__).parents[2] / "examples/per_change.sh"
    variables = {"PATH": f"{user.folder}:/usr/bin:/bin"}
    result = subprocess.run([example, "some/image", "192.0.2.1", "s.toml", "base"], cwd=user.folder, env=variables)
    calls = list(map(shlex.split, (user.folder / "calls").read_text().splitlines()))
    assert result.returncode == 1
    assert [call[1] for call in calls] == ["rev-parse", "build", "push", "bench", "report", "kpi"]
    assert "some/image:tag" in calls[3]
