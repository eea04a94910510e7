"""Jobs on a real control plane, in a namespace that allows no privileges. The kubelets are stand-ins."""

import json
import os
import re
import signal
import tarfile

import pytest

from paceline.data.recordio import write_records
from paceline.data.shapes import draw_shapes
from tests.launch.runs import User, by_rank, finish, lockstep, read_until, wait_until
from tests.support.kubernetes import control_plane

pytestmark = [pytest.mark.platform, pytest.mark.timeout(400)]

LAUNCH = ["launch", "--launcher", "kubernetes", "--image", "paceline"]
NOTHING = [], {}
AWKWARD = ["$(HOME)", "$(WORLD_SIZE)", "$$", "$$(A)", "$", "y", "no", "1e3", "0o7", "010", "~", "null", "", " a  b "]
AWKWARD += ["a: b # c", "- x", "*a", "!b", "{c}", "'\"\\", "one\n---\ntwo\n", "\t\r\x85\u2028", "é☃😀"]
AWKWARD += ["--", "--role=x"]
SAVE_ON_SIGTERM = """
import signal, sys, time
def save(*_):
    time.sleep(1)
    print("saved", file=open("checkpoint", "w"))
    print("saved")
    sys.exit(143)
signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(300)
"""
WRITE_EVERYWHERE = """
import os, pathlib, sys, tempfile
names = ["out/model é.pt", "/user/notes", "/elsewhere/a", f"{sys.argv[1]}-0001", "/data/kept"]
for name in [*names, "/user/.cache/b", f"{tempfile.gettempdir()}/scratch"]:
    pathlib.Path(name).parent.mkdir(exist_ok=True)
    pathlib.Path(name).write_text(os.environ["RANK"] * 100_000)
os.symlink("/job/out", "latest")
"""
COUNT_TRIES = """
import os, pathlib, time
file, restart = pathlib.Path("tries"), os.getenv("PACELINE_RESTART", "0")
file.write_text((file.read_text() if file.exists() else os.environ["RANK"] + ":") + restart)
print(*(os.environ[f"TORCHELASTIC_{name}"] for name in ("RUN_ID", "RESTART_COUNT", "MAX_RESTARTS")))
if restart == "0":
    time.sleep(300)
"""


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def user(tmp_path, kubernetes):
    user = User(tmp_path, kubernetes)
    user.variables |= kubernetes.variables()
    yield user
    user.clean_up()
    for fault in "no-logs", "rotating", "no-exec":
        (kubernetes.folder / fault).unlink(missing_ok=True)
    kubernetes.kubectl("delete", "jobs,pods,quota", "--all", "--now")


def create(kubernetes, kind, metadata, **spec):
    kubernetes.kubectl(
        "create", "-f", "-", text=json.dumps({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})
    )


def make_claim(kubernetes, name):
    """Return its folder."""
    folder, size, modes = kubernetes.folder / "claims" / name, {"storage": "1Gi"}, ["ReadWriteMany"]
    folder.mkdir(parents=True)
    create(
        kubernetes, "PersistentVolume", {"name": name}, accessModes=modes, capacity=size, hostPath={"path": str(folder)}
    )
    bound = {"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    create(kubernetes, "PersistentVolumeClaim", bound, accessModes=modes, resources={"requests": size}, volumeName=name)
    return folder


def last_error(result):
    assert "paceline: error: " in result.stderr, result.stderr
    return re.sub(r"paceline-[0-9a-f]{8}", "JOB", result.stderr.partition("paceline: error: ")[2])


def pod_named(kubernetes, suffix):
    (name,) = (pod["metadata"]["name"] for pod in kubernetes.get("pods") if pod["spec"]["hostname"].endswith(suffix))
    return name


def saved_files(user, pod):
    root = user.jobs / f"1/files/pod-{pod}"
    return {f"/{path.relative_to(root)}": path for path in root.rglob("*") if not path.is_dir() or path.is_symlink()}


def kill_an_agent(kubernetes):
    agents = [pid for pid, command in kubernetes.processes().items() if re.match(r"python3 .*agent\.pod ", command)]
    os.kill(agents[0], signal.SIGKILL)


def await_all(launcher, text, count):
    for _ in range(count):
        read_until(launcher.stdout, text)


def test_classify_trains_with_a_server_and_leaves_only_its_results(user, kubernetes):
    claim, mount = make_claim(kubernetes, "work"), user.folder
    write_records(claim / "train.rec", draw_shapes(32, seed=0))
    write_records(claim / "val.rec", draw_shapes(9, seed=1))
    flags = f"-n 2 -s 1 --volume work:{mount} --worker-resources cpu=1,memory=2Gi --shm-size 1Gi".split()
    recipe = f"""paceline train classify --data-train {mount}/train.rec --data-val {mount}/val.rec --out {mount}/run
        --network resnet8 --image-shape 3,8,8 --data-nthreads 0 --num-epochs 1 --batch-size 4 --kv-store dist_async"""
    result = finish(user.start(*LAUNCH, *flags, *recipe.split()), 300)
    assert result.returncode == 0, result.stderr
    assert "outside its volumes" not in result.stderr
    last = json.loads((claim / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["event"], last["step"], last["examples"]) == ("validation", 4, 9)
    assert (claim / "run/model.safetensors").exists()
    assert kubernetes.leftovers() == NOTHING


def test_arguments_variables_and_ranks_arrive_as_given(user, kubernetes):
    user.variables["TOKEN"] = "hunter2 $(HOME)"
    names = ["TOKEN", "TEXT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME"]
    names += ["GROUP_RANK", "GROUP_WORLD_SIZE"]
    show = f"import json, os, sys; print(json.dumps([sys.argv[1:], *map(os.getenv, {names})]))"
    flags = ["-n", 4, "--workers-per-host", 2, "--worker-resources", "cpu=4", "--env", "TOKEN"]
    result = user.run(*LAUNCH, *flags, "--env-worker", f"TEXT={''.join(AWKWARD)}", "python", "-c", show, *AWKWARD)
    assert result.returncode == 0, result.stderr
    assert {rank: json.loads(line) for rank, (line,) in by_rank(result.stdout).items()} == {
        rank: [
            AWKWARD,
            "hunter2 $(HOME)",
            "".join(AWKWARD),
            str(rank),
            "4",
            str(rank % 2),
            "2",
            "eth0",
            str(rank // 2),
            "2",
        ]
        for rank in range(4)
    }


def test_a_job_that_replaces_ddp_and_builds_none_is_told_so(user, kubernetes):
    result = user.run(*LAUNCH, "-n", 1, "--replace-ddp", "python3", "-c", "pass")
    assert (result.returncode, result.stderr.count("--replace-ddp had no effect")) == (0, 1), result.stderr


def test_files_outside_the_volumes_are_copied_to_the_jobs_folder(user, kubernetes):
    claim = make_claim(kubernetes, "data")
    make_claim(kubernetes, "inputs")
    flags = """-n 2 --volume data:/data --volume inputs:/inputs:ro --fs-group 1000 --node-selector pool=test
        --label example.com/queue=vision --active-deadline 600 --image paceline:busy"""
    # A pull that may yet succeed is waited for.
    user.shorten("platforms.kubernetes.pod_watcher", "PERMANENT_ERROR_SECONDS", 0)
    prefix = f"{user.folder}/epoch"
    result = user.run(*LAUNCH, *flags.split(), "python", "-c", WRITE_EVERYWHERE, prefix)
    assert result.returncode == 0, result.stderr
    for pod in range(2):
        files = saved_files(user, pod)
        assert str(files.pop("/job/latest").readlink()) == "/job/out"
        assert files.pop(f"{prefix}-0001").stat().st_size == 100_000  # The two pods share this machine's folder.
        expected = dict.fromkeys(["/job/out/model é.pt", "/user/notes", "/elsewhere/a"], str(pod) * 100_000)
        assert {name: path.read_text() for name, path in files.items()} == expected
    assert f"wrote 5 files outside its volumes, now in {user.jobs}/1/files/pod-1" in result.stderr
    assert (claim / "kept").exists()
    assert kubernetes.leftovers() == NOTHING


def test_a_recipe_without_a_volume_keeps_its_run(user, kubernetes):
    write_records(make_claim(kubernetes, "shapes") / "train.rec", draw_shapes(8, seed=0))
    recipe = """paceline train classify --data-train /data/train.rec --network resnet8 --image-shape 3,8,8
        --data-nthreads 0 --num-epochs 1 --batch-size 4"""
    result = finish(user.start(*LAUNCH, "-n", 1, "--volume", "shapes:/data", *recipe.split()), 300)
    assert result.returncode == 0, result.stderr
    assert {"/job/run/model.safetensors", "/job/run/metrics.jsonl"} <= set(saved_files(user, 0))


def test_a_restart_finds_the_files_of_the_last_try_even_those_of_a_killed_container(user, kubernetes):
    user.shorten("platforms.kubernetes.cleanup", "BACKUP_SECONDS", 1)
    launcher = user.start(*LAUNCH, "-n", 2, "--max-restarts", 1, "python", "-c", COUNT_TRIES)
    wait_until(lambda: all((user.jobs / f"1/files/pod-{pod}/job/tries").exists() for pod in range(2)), 90)
    kill_an_agent(kubernetes)
    result = finish(launcher)
    assert result.returncode == 0, result.stderr
    assert [saved_files(user, pod)["/job/tries"].read_text() for pod in range(2)] == ["0:01", "1:01"]
    first_job = re.search(r"paceline-[0-9a-f]{8}", result.stderr)[0]
    assert by_rank(result.stdout) == {rank: [f"{first_job} 0 1", f"{first_job} 1 1"] for rank in range(2)}


def test_a_killed_containers_files_are_kept_without_restarts_too(user, kubernetes):
    user.shorten("platforms.kubernetes.cleanup", "BACKUP_SECONDS", 1)
    launcher = user.start(*LAUNCH, "-n", 1, "python", "-c", COUNT_TRIES)
    copy = user.jobs / "1/files/pod-0"
    wait_until((copy / "job/tries").exists, 90)
    kill_an_agent(kubernetes)
    result = finish(launcher)
    assert result.returncode != 0
    assert f"wrote is in {copy}" in result.stderr
    assert (copy / "job/tries").read_text() == "0:0"


def test_results_that_cannot_be_copied_keep_their_pod(user, kubernetes):
    (kubernetes.folder / "no-exec").touch()
    result = user.run(*LAUNCH, "-n", 1, "--max-restarts", 1, "sh", "-c", "echo weights > model")
    assert result.returncode == 1
    assert last_error(result).startswith("JOB-0: cannot copy the files outside its volumes (")
    (kubernetes.folder / "no-exec").unlink()
    copy, delete = result.stderr.splitlines()[-2:]
    assert finish(user.start_program("sh", "-ec", f"{copy}; {delete}")).returncode == 0
    with tarfile.open(*user.folder.glob("*.tar")) as archive:
        assert archive.extractfile("job/model").read() == b"weights\n"


def test_the_first_error_is_shown_once_with_its_status_and_a_restart_follows(user, kubernetes):
    fault = "sys.exit(3) if os.getenv('PACELINE_RESTART') else 1 / 0"
    result = user.run(*LAUNCH, "-n", 3, "--max-restarts", 1, *lockstep(10, 1, 4, fault))
    assert result.returncode == 3
    assert re.search(r"warning: rank 1 on paceline-\w+-1 failed with status 1 after step 4", result.stderr)
    assert result.stderr.count("Traceback") == result.stderr.count("ZeroDivisionError") == 1
    assert last_error(result).startswith("rank 1 on JOB-1 failed with status 3 after step 4.")
    assert kubernetes.leftovers() == NOTHING


def test_a_stall_names_the_rank_and_its_stack(user, kubernetes):
    launcher = user.start(*LAUNCH, "-n", 2, "--stall-timeout", 5, *lockstep(10, 1, 2, "hang_here()"))
    result = finish(launcher)
    assert result.returncode == 1
    assert "The others are waiting for rank 1 on JOB-1 after step 2." in last_error(result)
    assert "in hang_here" in last_error(result)


def test_a_stall_ends_the_job_when_no_log_can_be_read_but_not_while_one_pod_works(user, kubernetes):
    (kubernetes.folder / "no-logs").touch()
    claim = make_claim(kubernetes, "stall")
    script = '[ "$RANK" = 0 ] || { for n in $(seq 30); do echo $n; sleep 0.2; done; touch /data/done; }; sleep 300'
    result = user.run(*LAUNCH, "-n", 2, "--stall-timeout", 0.5, "--volume", "stall:/data", "sh", "-c", script)
    assert result.returncode == 1
    assert "no progress in any pod for 2 s" in last_error(result)
    assert (claim / "done").exists()


def test_a_stopped_job_saves_first(user, kubernetes):
    started = user.run(*LAUNCH, "-n", 2, "--detach", "python", "-c", SAVE_ON_SIGTERM)
    assert (started.returncode, started.stdout) == (0, "1\n")
    follower = user.start("logs", "--follow", 1)
    await_all(follower, "ready", 2)
    assert user.run("stop", 1).stdout == "job 1: stopped\n"
    await_all(follower, "saved", 2)
    assert [saved_files(user, pod)["/job/checkpoint"].read_text() for pod in range(2)] == ["saved\n"] * 2
    assert kubernetes.leftovers() == NOTHING


def test_an_evicted_pod_is_reported_and_all_workers_save_first(user, kubernetes):
    launcher = user.start(*LAUNCH, "-n", 2, "python", "-c", SAVE_ON_SIGTERM)
    await_all(launcher, "ready", 2)
    name = pod_named(kubernetes, "-1")
    (job,) = kubernetes.get("jobs")
    owners = [item["metadata"]["ownerReferences"][0]["uid"] for item in kubernetes.get("services,secrets,netpol")]
    assert owners == [job["metadata"]["uid"]] * 3
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    kubernetes.kubectl("create", "--raw", f"/api/v1/namespaces/default/pods/{name}/eviction", "-f", "-", text=eviction)
    result = finish(launcher)
    assert result.returncode == 1
    assert re.match(r"JOB-1: lost this pod on \w+ \(EvictionByEvictionAPI: ", last_error(result))
    assert by_rank(result.stdout) == {0: ["saved"], 1: ["saved"]}
    assert kubernetes.leftovers() == NOTHING


def test_a_broken_or_rotated_log_is_resumed_and_a_killed_launcher_leaves_nothing(user, kubernetes):
    count = "import itertools, time\nfor n in itertools.count(): print(n); time.sleep(0.02)"
    user.shorten("platforms.kubernetes.pod_connection", "_FAILURES_BEFORE_WARNING", 1)
    launcher = user.start(*LAUNCH, "-n", 1, "python", "-c", count)
    lines = [read_until(launcher.stdout, "] 0")]
    (kubernetes.folder / "no-logs").touch()
    (kubernetes.folder / "rotating").touch()
    read_until(launcher.stderr, "cannot read the log")
    (kubernetes.folder / "rotating").unlink()
    (kubernetes.folder / "no-logs").unlink()
    pod = pod_named(kubernetes, "-0")
    last_so_far = int(re.findall(r'"data": "(\d+)', kubernetes.kubectl("logs", pod))[-1])
    lines += [launcher.stdout.readline() for _ in range(last_so_far + 5)]
    assert by_rank("".join(lines)) == {0: list(map(str, range(len(lines))))}
    launcher.send_signal(signal.SIGKILL)
    wait_until(lambda: kubernetes.leftovers() == NOTHING, 90)


def test_without_logs_the_pods_status_is_the_last_error(user, kubernetes):
    (kubernetes.folder / "no-logs").touch()
    result = user.run(*LAUNCH, "-n", 2, "sh", "-c", '[ "$RANK" = 0 ] && exec sleep 300; echo "no luck" >&2; exit 7')
    assert result.returncode == 7
    assert last_error(result).startswith("rank 1 on JOB-1 failed with status 7.")
    assert "rank 1] no luck" in result.stderr


def test_a_node_that_stops_reporting_is_named(user, kubernetes):
    launcher = user.start(*LAUNCH, "-n", 1, "--outage-timeout", 5, "sh", "-c", "echo ready; exec sleep 300")
    read_until(launcher.stdout, "ready")
    (kubernetes.folder / "no-logs").touch()
    unready = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "False"}]}})
    kubernetes.kubectl("patch", "pod", pod_named(kubernetes, "-0"), "--subresource=status", "-p", unready)
    assert "has stopped reporting. Waiting up to 5 s." in read_until(launcher.stderr, "warning: the node of")
    assert last_error(finish(launcher)).startswith("JOB-0: lost this pod (its node has stopped reporting).")


def test_the_dry_run_creates_nothing_and_its_manifests_run_without_a_launcher(user, kubernetes):
    user.variables["TOKEN"] = "hunter2"
    script = 'echo "rank $RANK has $PACELINE_SECRET and $TOKEN"'
    manifests = user.run(*LAUNCH, "-n", 2, "--env", "TOKEN", "--dry-run", "sh", "-c", script).stdout
    assert kubernetes.leftovers() == NOTHING
    assert finish(user.start_program("sh", "-c", manifests.splitlines()[1].removeprefix("#"))).returncode == 0
    kubernetes.kubectl("create", "-f", "-", text=manifests)
    try:
        wait_until(lambda: kubernetes.get("jobs")[0]["status"].get("succeeded") == 2, 90)
        assert "rank 1 has <secret> and hunter2" in kubernetes.kubectl("logs", pod_named(kubernetes, "-1"))
    finally:
        kubernetes.kubectl("delete", "-f", "-", "--cascade=foreground", text=manifests)


@pytest.mark.parametrize(
    ("flags", "status", "expected"),
    [
        ("--image absent true", 2, 'cannot start (ErrImagePull: failed to pull image "absent"'),
        ("--worker-resources gpu=2 --pending-timeout 0.5 true", 1, "JOB-0: still pending after 0.5 s ("),
        ("--image python true", 2, "No module named 'paceline'"),
        ("--image paceline:rebuilt -n 2 sleep 300", 2, "the pods have different images for paceline:rebuilt (sha256:"),
        ("--worker-resources gpu=1 true", 2, "JOB-0: the pod has a GPU, but the image's torch cannot use it ("),
        ("--volume new:/data true", 2, "the volume at /data is empty, and user 0 may not write to it. Add --fs-group"),
        ("paceline train classify --resume", 2, "--resume can never find a checkpoint in /job/run"),
        ("train.py", 2, "JOB-0: cannot find the program 'train.py'. Run it as `python train.py`."),
    ],
)
def test_a_pod_that_cannot_start_is_reported_with_the_reason(user, kubernetes, flags, status, expected):
    user.shorten("platforms.kubernetes.pod_watcher", "PERMANENT_ERROR_SECONDS", 0)
    if "new:" in flags:
        os.chown(make_claim(kubernetes, "new"), 1, 1)
    result = user.run(*LAUNCH, "-n", 1, *flags.split())
    assert result.returncode == status
    assert expected in last_error(result)
    wait_until(lambda: kubernetes.leftovers() == NOTHING)  # A pod that was being made is left to the collector.


@pytest.mark.parametrize(
    ("who", "flags", "expected"),
    [
        ("stranger", "", "cannot use the cluster test (You must be logged in to the server"),
        ("nobody", "", "kubectl has no cluster to talk to"),
        ("viewer", "", "in namespace default of test, you may not create jobs.batch, patch jobs.batch, delete jobs"),
        ("admin", "--namespace absent", 'namespaces "absent" not found'),
        ("admin", "--worker-resources gpu=2", "1 pod of nvidia.com/gpu=2, but the cluster's 3 nodes can hold 0"),
        ("admin", "-n 3 -s 1", "the job needs pods=4 in all, but the cluster's 3 nodes can offer pods=3"),
        ("admin", "--node-selector pool=absent", "no node has all the labels of --node-selector"),
        ("editor", "--volume absent:/data", "namespace default has no PersistentVolumeClaim 'absent'"),
        ("editor", "--volume /data:/data", 'violates PodSecurity "restricted:latest": restricted volume types'),
    ],
)
def test_what_is_missing_is_named_before_anything_is_created(user, kubernetes, who, flags, expected):
    user.variables |= kubernetes.variables(who)
    result = user.run(*LAUNCH, "-n", 1, *flags.split(), "true")
    assert result.returncode == 2
    assert expected in last_error(result)
    assert not user.jobs.exists()


def test_a_job_past_the_quota_is_refused_unless_told_to_wait_and_then_says_what_for(user, kubernetes):
    create(kubernetes, "ResourceQuota", {"name": "small"}, hard={"pods": "1"})
    wait_until(lambda: kubernetes.kubectl("get", "quota", "small", "-o", "jsonpath={.status.used.pods}") == "0", 90)
    flags = [*LAUNCH, "-n", 2, "--worker-resources", "gpu=2"]
    refused = user.run(*flags, "true")
    assert refused.returncode == 2
    assert last_error(refused).startswith("the job needs pods=2, but the quota small allows pods=1")
    launcher = user.start(*flags, "--pending-timeout", 300, "true")
    said = ""
    while "(Unschedulable: " not in said or "(FailedCreate: " not in said:
        said += read_until(launcher.stderr, "waiting for")
    assert "0/3 nodes are available: 3 Insufficient nvidia.com/gpu" in said
    assert "exceeded quota: small" in said
    launcher.send_signal(signal.SIGINT)
    assert last_error(finish(launcher)) == "job 1 was stopped by SIGINT.\n"
    wait_until(lambda: kubernetes.leftovers() == NOTHING)
