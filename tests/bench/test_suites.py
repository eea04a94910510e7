"""Reading suites and scripts' metrics, and replaying a network, none of which needs a job."""

from pathlib import Path

import pytest
import torch
import torchvision

from paceline.bench import results
from paceline.bench.jobs import list_jobs
from paceline.bench.suite import parse_suite, read_suite
from paceline.bench.trials import read_metrics
from paceline.bench.worker import trace_layers
from paceline.kpi import Baseline

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
MATRIX = "[models]\nresnet18 = {}\n[shapes]\ntwo = { workers = 2 }\n"


def test_a_suite_reads_the_same_however_it_is_spelled(tmp_path):
    clean = 'links = ["1gbit", "9mbit+30ms"]\nat_once = 2\nengines = ["paceline+int8+factors"]\n' + MATRIX
    typed = (
        '\ufeffLinks = ["1000 Mb/s", "9Mbit + 30.0 MS"]\nat-once = 2\n\nEngines = ["Paceline + factors + INT8"]\n'
        + MATRIX
    )
    (tmp_path / "typed.toml").write_text(typed.replace("[models]", "[Models]"), newline="\r\n")
    assert read_suite(tmp_path / "typed.toml") == parse_suite(clean, Path())


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", "", "nothing to run"),
        ("repeats: 3", "", "is not valid TOML"),
        ("repeat = 3\n" + MATRIX, "", "unknown key 'repeat'. Use repeats"),
        ("repeats = 0\n" + MATRIX, "", "repeats must be greater than or equal to 1, but got 0"),
        ("repeats = true\n" + MATRIX, "", "but got True"),
        ('engines = ["horovod"]\n' + MATRIX, "", "unknown engine 'horovod'"),
        ('engines = ["ddp+int8"]\n' + MATRIX, "", "ddp takes one of fp16, bf16, powersgd"),
        ('engines = ["paceline+int8+int4"]\n' + MATRIX, "", "paceline takes one of"),
        ('links = ["100MB/s"]\n' + MATRIX, "", "must be in bits per second"),
        ('links = ["9mbit+30"]\n' + MATRIX, "", "round trip must be under 10 s and in ms"),
        ('links = ["1gbit+3ms"]\n' + MATRIX, "", "latency can be emulated only up to 200mbit"),
        ('links = ["1gbit"]\n' + MATRIX, "-H hosts", "`-H hosts` does not apply"),
        ('links = ["1gbit"]\n' + MATRIX + "big = { workers = 99 }", "", "too many hosts to emulate"),
        (MATRIX + "three = 3", "", "shapes.three must be a table"),
        (MATRIX + "three = { servers = 3 }", "", "shapes.three.workers is missing"),
        (MATRIX + f"{'x' * 60} = {{ workers = 3 }}", "", "1 to 50 bytes"),
        (MATRIX + "[kpis]\nspeed = { threshold = 5 }", "", "kpis.speed.threshold must be less than 1, but got 5"),
        (MATRIX.replace("resnet18", "resnet19"), "", "no network 'resnet19'. Set network to one such as resnet18"),
        (MATRIX.replace("{}", "{ batch = 1, size = 8 }"), "", "cannot train on 1 images of size 8"),
        (MATRIX.replace("{}", '{ command = "true", batch = 1 }'), "", "a command and no other key"),
        (MATRIX.replace("{}", "{ replay_ms = 9, accuracy_steps = 9 }"), "", "cannot learn"),
        ('engines = "paceline+factors"\n' + MATRIX.replace("{}", "{ replay_ms = 9 }"), "", "need a real model"),
        (MATRIX, "-n 3", "Give workers and servers in [shapes]"),
        (MATRIX, "--lancher ssh", "No such option"),
        (MATRIX + 'big = { workers = 9, launch = "-H hosts" }', "", "shape big cannot be launched: -n 9 is more"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_suite_is_refused_before_any_job(command, tmp_path, monkeypatch, text, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("hosts").write_text("a.invalid slots=2\n")
    Path("suite.toml").write_text(text)
    status, output = command("bench", "suite.toml", *flags.split())
    assert (status, message in output) == (2, True), output
    assert not Path("state").exists()
    assert results.read_run(Path("bench-runs/suite")).state == "unfinished"


def test_only_shapes_with_hosts_of_their_own_may_run_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    Path("hosts").write_text("me@A.invalid:22\nb.invalid\n")
    launches = ["", "--hostfile=hosts", "--launcher ec2 --yes", "--launcher slurm --slurm-options '-N 2'"]
    shapes = "".join(f'{n} = {{ workers = 2, launch = "{launch}" }}\n' for n, launch in enumerate(launches))
    jobs = list_jobs(parse_suite(f"[shapes]\n{shapes}", Path()), [])
    assert [job.hosts for job in jobs] == [{"localhost"}, {"a.invalid", "b.invalid"}, set(), set()]


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("suites/*.toml")), ids=lambda path: path.stem)
def test_the_shipped_suites_and_baselines_open(path):
    suite = read_suite(path)
    assert list_jobs(suite, [])
    baseline = Baseline(BENCHMARKS / "baselines" / path.stem)
    assert all(len(baseline.runs_of(name)[0]) in (1, suite.repeats) for name in baseline.files)


@pytest.mark.parametrize(
    ("line", "pairs"),
    [
        ("[h rank 0] **metrics_data: speed = 12.5, top 1 = 9e-1", [("speed", 12.5), ("top 1", 0.9)]),
        ("INFO **metrics_data:a=1;b=-2,", [("a", 1), ("b", -2)]),
        ("speed = 3", []),
        ("**metrics_data: a = 1,5", None),
        ("**metrics_data: a = 1,234, b = 2", None),
        ("**metrics_data: a = tensor(1.)", None),
        ("**metrics_data: 3", None),
    ],
)
def test_a_metrics_line_gives_its_numbers_or_is_refused(line, pairs):
    if pairs is None:
        with pytest.raises(ValueError, match="is not `name = number`"):
            read_metrics(line)
    else:
        assert read_metrics(line) == pairs


@pytest.mark.parametrize("network", ["vgg16", "resnet50", "vit_b_32"])
def test_a_replay_has_every_parameter_and_all_of_the_time(network):
    with torch.device("meta"):
        meta_network = torchvision.models.get_model(network)
    layers = trace_layers(meta_network, 224)
    shapes = [shape for layer in layers for shape in layer.shapes]
    assert sorted(shapes) == sorted(parameter.shape for parameter in meta_network.parameters())
    assert sum(layer.share for layer in layers) == pytest.approx(1)
    assert len(layers) > 15
    if network == "vgg16":  # Its second convolution has 1.85 of its 15.47 billion products.
        assert layers[1].share == pytest.approx(1.85 / 15.47, rel=0.01)
