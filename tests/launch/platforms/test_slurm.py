"""A real Slurm of three nodes, each with four CPUs and two make-believe GPUs."""

import re
import shlex
import sys
from functools import partial

import pytest

from tests.launch import promises
from tests.launch.runs import User, by_rank, finish, lockstep, read_until, wait_until
from tests.support import needs, schedulers

pytestmark = pytest.mark.platform

LAUNCH = ["launch", "--launcher", "slurm"]


@pytest.fixture(scope="module")
def variables(cluster):
    try:
        yield schedulers.start_slurm(cluster)
    finally:
        schedulers.remove_cgroups(cluster)


@pytest.fixture
def slurm(cluster, variables):
    return lambda line, *words: schedulers.ask(cluster, variables, *line.split(), *words)


@pytest.fixture
def user(tmp_path, cluster, variables, slurm):
    user = User(tmp_path, cluster)
    user.variables |= variables
    yield user
    user.clean_up()
    try:
        wait_until(lambda: not (slurm("squeue --noheader") or schedulers.without_daemons(user.processes())), 60)
    finally:
        slurm("scancel --user=root")


def inside(user, allocation, *arguments):
    return finish(user.start_program(*allocation.split(), *user.program, *LAUNCH, *arguments))


def submit_script(user, *arguments):
    """Return the number of a batch job whose script launches on all three nodes."""
    (user.folder / "job.sh").write_text(f"#!/bin/bash\n{shlex.join(map(str, [*user.program, *LAUNCH, *arguments]))}\n")
    return finish(user.start_program("sbatch", "--parsable", "--nodes=3", "job.sh")).stdout.strip()


def test_a_preempted_batch_job_saves_and_a_submitted_one_finishes_its_run(user, slurm):
    submit_script(user, *promises.classify(user, epochs=10_000))
    wait_until(lambda: any(user.folder.glob("run/checkpoints/step-*")), 120)
    slurm("sbatch --partition=urgent --nodes=3 --exclusive --output=/dev/null --wrap=true")
    first = user.run("logs", "--follow", 1)
    assert first.returncode == 1
    assert "the scheduler sent SIGTERM" in first.stderr
    step = int(re.search(r"after step (\d+)\. A checkpoint is saved", first.stderr)[1])
    launch = partial(user.run, *LAUNCH, "--workers-per-host", 1)
    second = promises.check_classify_finishes(user, launch, epochs=step // 4 + 1)
    assert re.search(rf"(?i)resum.* step {step}\b", second.stdout + second.stderr)


@pytest.mark.parametrize("ending", ["scancel {}", "scontrol update JobId={} EndTime=now"])
def test_workers_save_when_a_batch_job_is_cancelled_or_out_of_time(user, slurm, ending):
    number = submit_script(user, "python", "-c", promises.SAVE_ON_SIGTERM, 7)
    promises.await_files(user, "ready0", "ready1", "ready2")
    slurm(ending.format(number))
    wait_until(lambda: not slurm("squeue --noheader"), 120)
    assert sorted(path.name for path in user.folder.glob("saved*")) == ["saved0", "saved1", "saved2"]


def test_a_workers_exception_is_reported_once_with_its_status_inside_an_allocation(user):
    promises.check_exception_is_reported(user, partial(inside, user, "salloc --nodes=3"))


def test_a_workers_exception_is_reported_once_with_its_status_by_a_submitted_job(user):
    promises.check_exception_is_reported(user, partial(user.run, *LAUNCH, "-n", 5))


def test_text_and_files_arrive_as_given(user):
    promises.check_text_and_files_arrive(user, partial(inside, user, "salloc --nodes=3"))


@pytest.mark.parametrize("shape", ["--gpus-per-node=2", "--ntasks-per-node=2 --gpus-per-task=1 --cpus-per-task=2"])
def test_each_gpu_or_task_gets_a_worker_that_sees_all_of_its_nodes_gpus(user, cluster, shape):
    result = inside(user, f"salloc --nodes=2 {shape}", "sh", "-c", "echo $(hostname) $LOCAL_RANK $CUDA_VISIBLE_DEVICES")
    expected = [[f"{host} {local_rank} 0,1"] for host in cluster.hosts[:2] for local_rank in (0, 1)]
    assert list(by_rank(result.stdout).values()) == expected, result.stderr


def test_tasks_per_node_give_the_slots_where_slurm_does_not_total_them(user):
    result = inside(user, "salloc --nodes=2 --ntasks-per-node=3 env -u SLURM_NTASKS", "--dry-run", "true")
    assert result.stdout.startswith("# 6 workers on 2 hosts"), result.stderr


def test_a_waiting_job_says_why_and_leaves_the_queue_however_the_launcher_ends(user, slurm):
    launchers = [user.start(*LAUNCH, "-n", 1, "--slurm-options=--begin=now+1hour", "true") for _ in range(2)]
    for launcher in launchers:
        read_until(launcher.stderr, "is waiting to begin (reason: BeginTime)")
    launchers[0].terminate()
    launchers[1].kill()
    assert "was stopped by SIGTERM" in finish(launchers[0]).stderr
    wait_until(lambda: not slurm("squeue --noheader"), 60)


def test_a_killed_launcher_gives_its_nodes_back(user, slurm):
    launcher = user.start(*LAUNCH, "-n", 2, "--workers-per-host", 1, *lockstep(rank=0, step=1, fault="hang_here()"))
    read_until(launcher.stdout, "hanging")
    assert slurm("squeue --noheader --format=%j,%D") == "paceline,2\n"
    launcher.kill()
    wait_until(lambda: not slurm("squeue --noheader"), 60)


@pytest.mark.parametrize(
    ("allocation", "flags", "message"),
    [
        ("", "-n 3 -s 1 --workers-per-host 1", "Slurm refuses `--job-name=paceline --nodes=4 "),
        ("", "-n 1 --slurm-options=--gpus-per-task=3", "Requested node configuration is not available"),
        ("env PATH=/nowhere", "-n 1", "needs salloc, sbatch, scontrol, squeue, srun on PATH"),
        ("env SLURM_JOB_ID=9999", "-n 1", "cannot use Slurm job 9999"),
        ("salloc --ntasks=2", "-n 3", "-n 3 is more workers than the 2 CPUs of Slurm job"),
        ("salloc", "--workers-per-host 2", "describe a new allocation"),
        ("srun --ntasks=2", "", "srun has started 2 launchers"),
    ],
)
def test_what_cannot_work_is_refused_before_a_job_exists(user, allocation, flags, message):
    promises.check_refused(user, inside(user, allocation, *flags.split(), "true"), message)


@pytest.mark.parametrize(
    ("version", "allocation", "flags", "message"),
    [
        ("slurm 20.02.7", "", "-n 1", "needs Slurm 20.11 or later, and this is 20.02"),
        ("slurm-wlm 21.08.5", "salloc", "--sync-dst-dir /tmp/there", "--sync-dst-dir needs Slurm 22.05 or later"),
    ],
)
def test_a_slurm_that_is_too_old_is_refused(user, version, allocation, flags, message):
    (user.folder / "srun").write_text(f"#!/bin/sh\necho {version}\n")
    (user.folder / "srun").chmod(0o755)
    user.variables["PATH"] = f"{user.folder}:{user.variables['PATH']}"
    promises.check_refused(user, inside(user, allocation, *flags.split(), "true"), message)


def test_init_joins_under_mpichs_mpirun_whose_processes_share_a_task_on_each_node(user):
    needs.programs("mpirun.mpich")
    allocation = ["salloc", "--nodes=2", "--ntasks-per-node=2"]
    result = finish(user.start_program(*allocation, "mpirun.mpich", sys.executable, "-c", promises.SUM_RANKS))
    expected = [f"{rank} of 4, local {rank % 2}: 10" for rank in range(4)]
    assert sorted(result.stdout.splitlines()) == expected, result.stderr


def test_init_joins_under_a_bare_srun(user):
    result = finish(user.start_program("srun", "--nodes=2", "--ntasks=3", sys.executable, "-c", promises.SUM_RANKS))
    expected = ["0 of 3, local 0: 6", "1 of 3, local 1: 6", "2 of 3, local 0: 6"]
    assert sorted(result.stdout.splitlines()) == expected, result.stderr
