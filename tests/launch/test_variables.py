"""A worker finds the variables that torchrun would give it, and none that would make it a scheduler's task."""

import json
import re
import sys

from tests.launch.runs import by_rank, finish

SHOW = "import json, os; os.write(1, json.dumps(dict(os.environ)).encode() + b'\\n')"
SPLIT_IN_TWO = f"""
import sys
from paceline.launch.launcher import fan_out
sys.exit(fan_out([sys.executable, "-c", {SHOW!r}], 2))
"""


def shown(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(lines[-1]) for lines in by_rank(result.stdout).values()]


def test_workers_get_all_that_torchrun_sets(user):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=3"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = finish(user.start_program(*torchrun, *rendezvous, "--tee=1", "--no-python", sys.executable, "-c", SHOW))
    theirs = [json.loads(text) for _, text in sorted(re.findall(r"\[default(\d)\]:(.*)", result.stdout))]
    ours = shown(user.run("launch", "-n", 2, "--max-restarts", 3, "python", "-c", SHOW))
    for expected, found in zip(theirs, ours, strict=True):
        # The signals are a setting of torchrun's own agent, which its workers happen to inherit.
        names = expected.keys() - user.variables.keys() - {"TORCHELASTIC_SIGNALS_TO_HANDLE"}
        assert "GROUP_RANK" in names and names - found.keys() == set()
        particular = {"MASTER_PORT", "OMP_NUM_THREADS", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
        names -= {*particular, "TORCHELASTIC_USE_AGENT_STORE"}
        assert {name: found[name] for name in names} == {name: expected[name] for name in names}


def test_uneven_hosts_are_numbered_after_a_restart_and_a_split(ssh_user, cluster):
    a, b, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{c} role=server\n{a} slots=1\n{b} slots=2\n")
    script = ["sh", "-c", '[ "$PACELINE_RESTART" ] && exec python -c "$0"', SPLIT_IN_TWO]
    workers = shown(ssh_user.run("launch", *cluster.flags("hosts"), "--max-restarts", 2, *script))
    names = ["ROLE_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
    places = ["".join(worker[name] for name in names) for worker in workers]
    assert places == ["0020", "1120", "2041", "3141", "4241", "5341"]
    names = ["ROLE_WORLD_SIZE", "GROUP_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"]
    assert {"".join(worker[name] for name in names) for worker in workers} == {"6212"}
    assert len({worker["TORCHELASTIC_RUN_ID"] for worker in workers}) == 1


def test_a_schedulers_task_is_hidden_and_its_allocation_is_not(user):
    task = ["SLURM_NTASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"]
    kept = ["SLURM_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_CPUS_PER_TASK", "OMPI_MCA_btl"]
    user.variables |= dict.fromkeys([*task, *kept, "GROUP_RANK"], "7")
    (worker,) = shown(user.run("launch", "-n", 1, "python", "-c", SHOW))
    assert [name for name in [*task, *kept, "GROUP_RANK"] if worker.get(name) == "7"] == kept


def test_the_frameworks_variables_that_stay_behind_are_named_without_their_values(ssh_user, cluster):
    ssh_user.variables = {name: value for name, value in ssh_user.variables.items() if not name.startswith("HF_")}
    ssh_user.variables |= {"HF_TOKEN": "hunter2", "MLFLOW_RUN_ID": "7", "WANDB_PROJECT": "p", "OTHER": "x"}
    result = ssh_user.run("launch", *cluster.flags(), "-n", 1, "--env", "WANDB_PROJECT", "python", "-c", SHOW)
    assert {"HF_TOKEN", "MLFLOW_RUN_ID", "WANDB_PROJECT"} & shown(result)[0].keys() == {"WANDB_PROJECT"}
    assert "not forwarding HF_TOKEN, MLFLOW_RUN_ID. To forward one, add --env NAME" in result.stderr
    assert "hunter2" not in result.stderr
    assert "not forwarding" not in ssh_user.run("launch", "-n", 1, "true").stderr
