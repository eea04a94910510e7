"""What `--launcher kubernetes` makes of its flags, and of a pod's status. No cluster is needed."""

import asyncio
import base64
import json
import subprocess
import sys
from fractions import Fraction

import pytest
import yaml
from typer.testing import CliRunner

from paceline.cli import app
from paceline.errors import InputError
from paceline.launch.agent.pod_output import PodLog
from paceline.launch.hosts import Host
from paceline.launch.platforms.kubernetes.kubectl import Kubectl
from paceline.launch.platforms.kubernetes.manifests import amount, read_resources
from paceline.launch.platforms.kubernetes.pod_connection import PodConnection
from paceline.launch.platforms.kubernetes.pod_state import PodState
from paceline.launch.platforms.kubernetes.pod_watcher import PodWatcher
from paceline.runtime.ranks import RankInfo


def launch(flags):
    words = ["launch", "--launcher", "kubernetes", "-n", "4", *flags.split()]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def dry_run(flags):
    return list(yaml.safe_load_all(launch(f"--dry-run --image example/train:1 {flags} python train.py")))


def pod_and_container(job):
    pod = job["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def test_each_role_has_its_own_job_resources_variables_and_volumes():
    flags = """-s 3 --namespace lab --workers-per-host 2 --worker-resources cpu=8,memory=32Gi,gpu=2 --shm-size 4Gi
        --server-resources cpu=500m --volume data:/data:ro --volume data:/out --volume /nvme:/scratch
        --env-worker MINE:w --env-server OURS:s"""
    secret, service, policy, servers, workers = objects = dry_run(flags)
    assert [(item["kind"], item["metadata"]["namespace"]) for item in objects] == [
        (kind, "lab") for kind in ("Secret", "Service", "NetworkPolicy", "Job", "Job")
    ]
    assert service["spec"]["clusterIP"] == "None"
    own = {"podSelector": {"matchLabels": service["spec"]["selector"]}}
    assert policy["spec"] == {**own, "policyTypes": ["Ingress"], "ingress": [{"from": [own]}]}
    for job, pods in (servers, 3), (workers, 2):
        assert [job["spec"][key] for key in ("completionMode", "completions", "parallelism")] == ["Indexed", pods, pods]
    (server_pod, server), (worker_pod, worker) = map(pod_and_container, (servers, workers))
    assert server["resources"]["requests"] == {"cpu": "500m"}
    assert worker["resources"]["requests"] == {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "2"}
    assert worker["resources"]["limits"] == worker["resources"]["requests"]
    assert [toleration["key"] for toleration in worker_pod["tolerations"]] == ["nvidia.com/gpu"]
    assert "tolerations" not in server_pod
    names = [{entry["name"] for entry in container["env"]} for container in (server, worker)]
    assert (names[0] - names[1], names[1] - names[0]) == ({"OURS"}, {"MINE"})
    sources = {volume.pop("name"): volume for volume in worker_pod["volumes"]}
    assert [
        (mount["mountPath"], sources[mount["name"]], mount.get("readOnly")) for mount in worker["volumeMounts"]
    ] == [
        ("/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": "4Gi"}}, None),
        ("/data", {"persistentVolumeClaim": {"claimName": "data", "readOnly": False}}, True),
        ("/out", {"persistentVolumeClaim": {"claimName": "data", "readOnly": False}}, False),
        ("/scratch", {"hostPath": {"path": "/nvme", "type": "Directory"}}, False),
    ]
    assert len(sources) == 3
    assert [mount["mountPath"] for mount in server["volumeMounts"]] == ["/dev/shm"]
    assert list(secret["data"]) == ["PACELINE_SECRET"]


def test_only_workers_replace_ddp():
    *_, servers, workers = dry_run("-s 1 --replace-ddp --factors")
    entry = {"name": "PACELINE_REPLACE_DDP", "value": '{"factors": true}'}
    assert [entry in pod_and_container(job)[1]["env"] for job in (servers, workers)] == [False, True]


def test_no_volumes_files_change_their_group_unasked_and_a_read_only_claims_never():
    volumes = "--volume imagenet:/data:ro --volume results:/work"
    pod, _ = pod_and_container(dry_run(volumes)[-1])
    assert "fsGroup" not in pod["securityContext"]
    pod, _ = pod_and_container(dry_run(f"{volumes} --fs-group 2000")[-1])
    assert pod["securityContext"]["fsGroup"] == 2000
    assert [volume["persistentVolumeClaim"] for volume in pod["volumes"][1:]] == [
        {"claimName": "imagenet", "readOnly": True},
        {"claimName": "results", "readOnly": False},
    ]


def test_pods_are_placed_labelled_and_limited_as_asked_and_no_autoscaler_moves_them():
    *_, servers, workers = objects = dry_run("-s 1 --node-selector a=b,c= --label x.io/queue=q --active-deadline 60")
    assert {item["metadata"]["labels"]["x.io/queue"] for item in objects} == {"q"}
    for job, selector in (workers, {"a": "b", "c": ""}), (servers, None):
        pod, _ = pod_and_container(job)
        assert (pod.get("nodeSelector"), pod["activeDeadlineSeconds"]) == (selector, 60)
        assert job["spec"]["template"]["metadata"]["annotations"] == {
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            "karpenter.sh/do-not-disrupt": "true",
        }


@pytest.mark.parametrize(
    ("flags", "policy"),
    [("", "Always"), ("--image a@sha256:0f", "IfNotPresent"), ("--image-pull-policy never", "Never")],
)
def test_a_tag_is_pulled_anew(flags, policy):
    assert pod_and_container(dry_run(flags)[-1])[1]["imagePullPolicy"] == policy


@pytest.mark.parametrize("flags", ["--env TOKEN", "--env-worker TOKEN:hunter2", "-s 1 --env-server TOKEN"])
def test_a_dry_run_shows_no_value_from_the_users_environment(monkeypatch, flags):
    monkeypatch.setenv("TOKEN", "hunter2")
    text = launch(f"--dry-run --image i {flags} true")
    secret, *others = yaml.safe_load_all(text)
    (own,) = (base64.b64decode(value).decode() for value in secret["data"].values())
    assert len(own) == 64
    assert own not in json.dumps(others)
    assert "hunter2" not in text
    assert base64.b64encode(b"hunter2").decode() not in text


@pytest.mark.parametrize(
    ("messages", "gives_up"),
    [
        (["pull QPS exceeded"], False),
        (["unexpected status code: 429 Too Many Requests", 'Back-off pulling image "a"'], False),
        (["failed to copy: read tcp 10.0.0.1:40404: i/o timeout"], False),
        (['failed to resolve reference "a": a: not found', 'Back-off pulling image "a"'], True),
        (["pull access denied, repository does not exist or may require authorization"], True),
        (["failed to authorize: 401 Unauthorized", "pull QPS exceeded"], False),
    ],
)
def test_only_a_pull_that_the_registry_refuses_is_given_up(messages, gives_up):
    link = PodConnection(Host("job-0"), [], None, print, None)
    watch = PodWatcher(None, None, [link], print, print)
    for message in messages:
        waiting = {"reason": "ImagePullBackOff" if "Back-off" in message else "ErrImagePull", "message": message}
        status = {"containerStatuses": [{"name": "paceline", "state": {"waiting": waiting}}]}
        watch._catch_up([{"metadata": {"name": "pod"}, "spec": {"hostname": "job-0"}, "status": status}])
    assert bool(link.state.fix) == gives_up


def test_the_limit_of_open_files_is_raised_to_suit_the_pods_or_else_named():
    script = """if True:
        import os, resource
        from paceline.launch.platforms.kubernetes import _allow_open_files
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))
        _allow_open_files(200)
        print(len([os.pipe() for _ in range(300)]))
        _allow_open_files(500)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert result.stdout == "300\n"
    assert "following 500 pods takes 1700 open files, but this machine's limit is 1024" in result.stderr


@pytest.mark.parametrize(
    "text", ["cpu=4,memory=16Gi,gpu=1", " CPUs = 4, Memory = 16Gi; GPUs=1,", "cpu=4 memory=16Gi nvidia.com/gpu=1"]
)
def test_resources_are_read_however_they_are_typed(text):
    assert read_resources("--flag", text) == {"cpu": "4", "memory": "16Gi", "nvidia.com/gpu": "1"}


def test_amounts_are_those_of_kubernetes():
    assert list(map(amount, ["500m", "1.5Gi", "2k", "3G", "12e6"])) == [Fraction(1, 2), 3 << 29, 2000, 3e9, 12e6]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "needs --image"),
        ("--image a;b", "must be a name such as .* but got 'a;b'"),
        ("--image i --namespace My_Lab", "'My_Lab' is not valid"),
        ("--image i --worker-resources memory=16", "memory in --worker-resources must be a size.*'16'"),
        ("--image i --worker-resources memory=512m", "must be a size.*'512m'"),
        ("--image i --worker-resources memory=16GB", "must be a size.*'16GB'"),
        ("--image i --worker-resources gpu=0.5", "a device cannot be divided"),
        ("--image i --worker-resources cpu=-1", "'cpu=-1' is not a valid amount"),
        ("--image i --worker-resources ram=1Gi", "'ram=1Gi' is not a valid resource"),
        ("--image i -s 1 --server-resources cpu=1,cpus=2", "--server-resources gives cpu twice"),
        ("--image i --shm-size 8g", "--shm-size must be a size.*'8g'"),
        ("--image i --volume data", "'data' is not valid"),
        ("--image i --volume ./data:/data", "is not valid"),
        ("--image i --volume a:/data --volume b:/data/", "a path of its own"),
        ("--image i --label queue", "--label takes labels such as"),
        ("--image i --label app.kubernetes.io/instance=a", "one that paceline sets itself"),
        ("--image i --node-selector a=b --node-selector a=c", "gives a twice"),
        ("--image i --image-pull-policy often", "must be Always, IfNotPresent or Never"),
        ("--image i --pending-timeout nan", "must be a positive number of seconds"),
        ("--image i --workers-per-host 3", "-n 4 must be a multiple of --workers-per-host 3"),
        ("--image i -n 2000", "the limit is 1024"),
        ("--image i --sync-dst-dir d", "does not take --sync-dst-dir"),
        ("--image i --prepare", "does not take --prepare"),
        ("--image i --interface eth1", "does not take --interface"),
        ("--image i --max-restarts 1 --min-workers 2", "does not take --min-workers"),
        ("--image i caf\udce9", "is not UTF-8 text"),
    ],
)
def test_bad_input_is_named(flags, expected):
    with pytest.raises(InputError, match=expected):
        launch(f"--dry-run {flags} true")


def test_a_missing_program_or_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="needs the program kubectl"):
        launch("--image i true")
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(InputError, match=r"pip install 'paceline\[kubernetes\]'"):
        dry_run("")


def test_a_secret_that_is_printed_in_pieces_stays_out_of_the_log(capsysbinary):
    log, place = PodLog("abcdef"), RankInfo()
    for piece in "it is ab", "cd", "ef, not abc":
        log.write({"kind": "output", "place": place, "stream": "stdout", "data": piece})
    log.write({"kind": "exit", "place": place})
    lines = map(json.loads, capsysbinary.readouterr().out.splitlines())
    assert "".join(line.get("data", "") for line in lines) == "it is <secret>, not abc"


def test_a_container_that_is_killed_for_its_memory_is_reported_so_though_its_agent_died_too():
    kubectl, events = Kubectl("test", "default"), []
    kubectl.command = ["true"]  # Its log is empty.
    link = PodConnection(Host("pod-0"), [RankInfo()], kubectl, print, None)
    link.on_event = events.append
    container = {"name": "paceline", "state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}
    link.state = PodState({"status": {"phase": "Failed", "containerStatuses": [container]}})
    asyncio.run(link.follow())
    assert events[-1] == {"kind": "exit", "place": RankInfo(), "returncode": -9, "out_of_memory": True}


@pytest.mark.parametrize(
    ("failed", "deleted", "is_news"),
    [("job-0", "job-1", False), ("job-server-0", "job-server-1", False), ("job-server-0", "job-1", True)],
)
def test_a_pod_that_its_job_deletes_because_another_has_failed_is_not_blamed(failed, deleted, is_news):
    links, news = [PodConnection(Host(name), [], None, print, None) for name in (failed, deleted)], []
    watch = PodWatcher(None, None, links, print, news.append)
    watch._catch_up(
        [
            {"metadata": {"name": deleted, "deletionTimestamp": "now"}, "spec": {"hostname": deleted}},
            {"metadata": {"name": failed}, "spec": {"hostname": failed}, "status": {"phase": "Failed"}},
        ]
    )
    assert [text.partition(".")[0] for text in news] == [f"{deleted}: lost this pod (it was deleted)"] * is_news
