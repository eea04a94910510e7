import json
import re
import subprocess

import pytest

from paceline.cli.doctor import DoctorFlags
from paceline.errors import InputError
from paceline.launch import checks
from paceline.launch.agent import environment
from paceline.launch.doctor import advise_balance, plan_downloads
from paceline.launch.doctor.findings import HostStatus
from paceline.launch.hosts import Host
from paceline.launch.model_shapes import read_model
from paceline.plan.cost import Workload
from tests.support import needs

A, B, C = map(Host, "abc")
VERSIONS = {"Python": "3.12.1", "paceline": "0.1.0", "torch": "2.9.0", "CUDA": "12.8"}


def found(problems):
    return [(problem.severity, problem.hosts, problem.what) for problem in problems]


def test_one_visit_finds_a_dead_host_a_slow_link_odd_data_and_low_limits_and_ends_with_an_all_reduce(ssh_user, cluster):
    a, b, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{a}\n{b}\n{c}\n{a}:23\n")
    data = cluster.scratch / "[red]train.rec"
    for index, script in enumerate(['echo same > "$0"', 'echo sane > "$0"', "mount -o remount,size=64M /dev/shm"]):
        subprocess.run(cluster.on(index, "sh", "-c", script, data), check=True)
    cluster.set_rate(1, "50mbit")
    workload = ["--model", "25.6M", "--batch-size", 32, "--step-time", 3]
    result = ssh_user.run("doctor", *cluster.flags("hosts"), "--data", data, *workload)
    assert result.returncode == 1
    for line in [
        f"error: {a}:23: cannot start the agent",
        f"error: {c}: {data} is absent\n  fix: Copy it",
        f"error: {b}: {data} differs",
        f"warning: {c}: /dev/shm has 64 MiB free",
        f"warning: {b}: its link carries",
        "all-reduce: correct on 3 of 4 hosts",
        f"the link is the limit; what helps: leave {b} out of the hostfile",
        "or else: use --batch-size",
        "or else: use --compression",
        "predicted for more hosts like the slowest: 8: ",
    ]:
        assert line in result.stdout
    assert 30 < int(re.search(r"its link carries (\d+) Mb/s", result.stdout)[1]) < 70
    assert result.stdout.count("SLOW") == 1
    assert ssh_user.processes() == {}


@pytest.mark.parametrize("hosts", [1, 2, 3, 4, 5, 6, 63, 64])
def test_a_link_is_timed_with_one_stream_at_a_time_and_with_a_second_partner_to_clear_it(hosts):
    rounds = list(plan_downloads(hosts))
    assert len(rounds) <= 6
    for pairs in rounds:
        assert len({host for pair in pairs for host in pair}) == 2 * len(pairs)
    downloads = {pair for pairs in rounds for pair in pairs}
    assert downloads == {(sender, receiver) for receiver, sender in downloads}
    for host in range(hosts):
        assert sum(receiver == host for receiver, _ in downloads) >= min(2, hosts - 1)


def test_a_pair_that_cannot_connect_is_named_in_json(ssh_user, cluster):
    a, b, c = cluster.hosts
    subprocess.run(cluster.on(1, "ip", "route", "add", "prohibit", "10.77.0.3"), check=True)
    try:
        result = ssh_user.run("doctor", *cluster.flags(), "--json")
    finally:
        subprocess.run(cluster.on(1, "ip", "route", "delete", "prohibit", "10.77.0.3"), check=True)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["all_reduce"]) == (1, False, None)
    assert {host["host"]: host["cannot_reach"] for host in report["hosts"]} == {a: [], b: [c], c: [b]}
    assert "--interface" in report["problems"][0]["fix"]


def test_blocked_ports_are_named_and_the_rule_that_is_printed_opens_them(ssh_user, cluster):
    needs.programs("iptables")
    a, b, _ = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{a}\n{b}\n")
    block = "iptables -A INPUT -i eth0 -p tcp --syn --dport 32768:65535 -j REJECT"
    subprocess.run(cluster.on(1, *block.split()), check=True)
    try:
        said = ssh_user.run("doctor", *cluster.flags("hosts")).stdout
        assert f"{a} cannot connect to {b} at 10.77.0.2 on TCP ports 32768-60999 (" in said
        subprocess.run(cluster.on(1, "sh", "-c", re.search(f"on {b}: sudo (.*)", said)[1]), check=True)
        assert ssh_user.run("launch", *cluster.flags("hosts"), "true").returncode == 0
    finally:
        subprocess.run(cluster.on(1, "iptables", "--flush"), check=True)


def test_balancing_is_advised_for_workers_of_different_speeds_or_cards():
    def advice(*flops, cards="xxx"):
        statuses = [HostStatus(slots, flops=each) for slots, each in zip([2, 1, 1], flops, strict=True)]
        for status, name in zip(statuses, cards, strict=True):
            status.resources = {"gpus": [{"name": name}]}
        return advise_balance(dict(zip([A, B, C], statuses, strict=True)))

    assert advice(3e12, 3.1e12, 2.9e12) is None
    assert re.search(r"on b computes at 33% .* up to 2\.5 times as fast.*--balance", advice(3e12, 1e12, 3e12))
    assert "the GPUs differ (x, y)" in advice(None, None, None, cards="xyx")


def test_a_server_host_needs_no_data_and_is_tried_with_a_real_sum(ssh_user, cluster):
    a, _, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{c} role=server\n{a}\n")
    subprocess.run(cluster.on(0, "touch", cluster.scratch / "val.rec"), check=True)
    result = ssh_user.run("doctor", *cluster.flags("hosts"), "--data", cluster.scratch / "val.rec")
    assert result.returncode == 0, result.stdout
    assert f"{c} (server)" in result.stdout
    assert re.search("all-reduce: correct on 2 of 2 hosts .*, with a sum on 1 server", result.stdout)
    assert ssh_user.processes() == {}


def test_half_a_question_about_scaling_is_refused(user):
    result = user.run("doctor", "--model", "resnet50")
    assert result.returncode == 2
    assert "--step-time" in result.stderr


@pytest.mark.slow
def test_a_model_is_a_count_or_a_name():
    assert [read_model(model)[0] for model in ("1000", "25.6m", "resnet18")] == [1000, 25_600_000, 11_689_512]


@pytest.mark.slow
def test_a_hugging_face_model_is_counted_from_its_configuration_with_tied_weights_once(tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": 6}
    (tmp_path / "config.json").write_text(json.dumps(config))
    count, shapes = read_model(str(tmp_path))
    assert (count, shapes[0].sizes) == (81_912_576, [50257, 768])  # distilgpt2


@pytest.mark.slow
def test_without_transformers_the_error_says_to_install_it(tmp_path, monkeypatch):
    (tmp_path / "transformers.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InputError, match="pip install transformers"):
        read_model("distilbert/distilgpt2")


def test_accumulation_reaches_the_prediction():
    flags = DoctorFlags(model="1K", batch_size=2, step_time=0.5, accumulation_steps=8)
    assert flags.workload() == Workload(4000, batch_size=2, step_seconds=0.5, accumulation=8)


def test_versions_that_differ_or_are_missing_are_pinned_on_the_odd_host():
    odd = {"Python": "3.12.9", "torch": "2.10.0", "CUDA": "none"}
    assert found(checks.check_versions({A: odd, B: VERSIONS, C: VERSIONS})) == [
        ("error", [A], "paceline is missing"),
        ("warning", [A], "Python is 3.12.9, but 3.12.1 on other hosts"),
        ("error", [A], "torch is 2.10.0, but 2.9.0 on other hosts"),
        ("error", [A], "CUDA is none, but 12.8 on other hosts"),
    ]
    assert found(checks.check_versions({A: VERSIONS, B: VERSIONS})) == []
    cpu_build = VERSIONS | {"torch": "2.9.0+cpu", "CUDA": "none"}
    assert found(checks.check_versions({A: VERSIONS, B: cpu_build}, server_hosts=[B])) == []


def test_too_few_gpus_and_a_busy_one_are_reported():
    gpus = environment.parse_gpus("1024, 16384, 550.54, Tesla T4\n[N/A], [N/A], 550.54, NVIDIA GB10\n")
    assert found(checks.check_gpus(A, gpus, slots=4, versions=VERSIONS, others=True)) == [
        ("error", [A], "2 GPUs for 4 slots"),
        ("warning", [A], "GPU 0 has 1.0 GiB free of 16.0 GiB"),
    ]


def test_a_full_disk_and_a_low_open_file_limit_are_reported():
    resources = {"shm_free_bytes": 2**33, "disk_free_bytes": 2**20, "open_files": 1024}
    assert [problem.check for problem in checks.check_resources(A, resources)] == ["disk", "files"]


@pytest.mark.parametrize("sampled", [False, True])
def test_a_folders_fingerprint_follows_its_names_sizes_and_contents(tmp_path, monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr(environment, "WHOLE_READ_BYTES", 4096)

    def digest(folder, **files):
        (tmp_path / folder).mkdir()
        for name, content in files.items():
            (tmp_path / folder / name).write_text(content)
        fingerprint = environment.fingerprint(str(tmp_path / folder))
        assert fingerprint["sampled"] == sampled
        return fingerprint["digest"]

    original = digest("original", a="1", b="2")
    assert digest("copy", b="2", a="1") == original
    assert original not in [digest("name", a="1", c="2"), digest("size", a="1", b="22"), digest("text", a="3", b="2")]
