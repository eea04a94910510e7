"""How fast the launcher starts, and how fast it reports each fault, on test hosts with a real sshd each.

As root, from the project's folder, with nothing else running:

    python -m benchmarks.launcher [NAME...]

Faults strike a real training job of three hosts, with data-loader children. A time runs from the fault until the
launcher has exited and no process is left on any host.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.launch.runs import User, finish, read_until, wait_until
from tests.support.cluster import ssh_cluster

TRAINING = """
import os, signal, sys, time, torch, paceline
job = paceline.init("cpu")
model = torch.nn.Linear(8, 1)
model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), lr=0.01))
for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(10**6, 8), 4, num_workers=1)):
    if (job.rank, step) == (2, 5):
        print("fault", os.getppid())
        exec(sys.argv[1])
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
"""
# Rank 2 kills itself in the job's first try. Each rank tells when its process began, and when it took its first step.
RESTARTED = """
import time
began = time.time()
import os, signal, torch, paceline
job = paceline.init("cpu")
model = torch.nn.Linear(8, 1)
model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), lr=0.01))
is_first_try = not os.path.exists("killed")
for step in range(10):
    if is_first_try and (job.rank, step) == (2, 5):
        open("killed", "w").write(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    if step == 0 and not is_first_try:
        open(f"stepped{job.rank}", "w").write(f"{began} {time.time()}")
"""


@contextmanager
def user_of(hosts):
    with tempfile.TemporaryDirectory() as folder, ssh_cluster(hosts, Path(folder)) as cluster:
        user = User(Path(folder), cluster)
        try:
            yield user, cluster
        finally:
            user.clean_up()


def help_page():
    def once():
        start = time.monotonic()
        subprocess.run([Path(sys.prefix, "bin/paceline"), "--help"], stdout=subprocess.DEVNULL, check=True)
        return time.monotonic() - start

    return f"{statistics.median(once() for _ in range(11)):.2f} s"


def timed_launch(hosts, *command):
    with user_of(hosts) as (user, cluster):
        start = time.monotonic()
        launcher = user.start("launch", *cluster.flags(), *command, stdout=subprocess.DEVNULL, stderr=None)
        _, status, usage = os.wait4(launcher.pid, 0)
        assert status == 0
        return f"{time.monotonic() - start:.1f} s, launcher at most {usage.ru_maxrss / 1000:.0f} MB"


def fault(code="pass", strike=None, flags=()):
    with user_of(3) as (user, cluster):
        launcher = user.start("launch", *cluster.flags(), *flags, "python", "-c", TRAINING, code)
        agent = int(read_until(launcher.stdout, "fault").split()[-1])
        start = time.monotonic()
        if strike:
            strike(cluster, launcher, agent)
        lines = [f"  {time.monotonic() - start:5.1f} s  {line}" for line in launcher.stderr]
        status = launcher.wait()
        wait_until(lambda: not user.processes())
        return f"{time.monotonic() - start:.1f} s, status {status}\n{''.join(lines[1:])}"


def restart(start):
    with user_of(3) as (user, cluster):
        (user.folder / "train.py").write_text(RESTARTED)
        statuses = [finish(process, 90).returncode for process in start(user, cluster)]
        if any(statuses):
            return f"failed with statuses {statuses}"
        killed = float((user.folder / "killed").read_text())
        times = [map(float, file.read_text().split()) for file in user.folder.glob("stepped*")]
        began, stepped = map(max, zip(*times, strict=True))
        return (
            f"{stepped - killed:.1f} s to the next step, of which {began - killed:.1f} s before the last worker began"
        )


def under_launch(user, cluster):
    return [user.start("launch", *cluster.flags(), "--max-restarts", 1, "python", "train.py")]


def under_torchrun(user, cluster):
    flags = f"--nnodes 3 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint {cluster.address(0)}:29400".split()
    torchrun = sys.executable, "-m", "torch.distributed.run", *flags
    return [
        subprocess.Popen(
            cluster.on(index, *torchrun, f"--rdzv-conf=is_host={not index}", f"--local-addr={address}", "train.py"),
            cwd=user.folder,
            stderr=subprocess.PIPE,
        )
        for index, address in enumerate(map(cluster.address, range(3)))
    ]


def bad_host(spoil, *arguments):
    with user_of(3) as (user, cluster):
        spoil(cluster)
        start = time.monotonic()
        result = finish(user.start(arguments[0], *cluster.flags(), *arguments[1:]))
        return f"{time.monotonic() - start:.1f} s, status {result.returncode}\n{result.stdout}{result.stderr}"


def unplug(cluster, *_):
    cluster.cut(2)


def hang_at_login(cluster):
    subprocess.run(cluster.on(2, "sh", "-c", "echo 'cat > /dev/null' > /root/.bashrc"), check=True)


def signal_to_launcher(number):
    return partial(fault, strike=lambda _, launcher, agent: launcher.send_signal(number))


def signal_to_agent(number):
    return partial(fault, strike=lambda _, launcher, agent: os.kill(agent, number))


MEASUREMENTS = {
    "help": help_page,
    "64-hosts": partial(timed_launch, 64, "true"),
    "100-MB": partial(timed_launch, 2, "sh", "-c", f"[ $RANK = 0 ] || yes {'x' * 99} | head -c 100000000"),
    "raise": partial(fault, "raise ValueError('bad batch')"),
    "kill": partial(fault, "os.kill(os.getpid(), signal.SIGKILL)"),
    "hang": partial(fault, "time.sleep(999)", flags=["--stall-timeout", 65]),
    "freeze": partial(fault, "os.kill(os.getpid(), signal.SIGSTOP)", flags=["--stall-timeout", 65]),
    "cable": partial(fault, strike=unplug, flags=["--outage-timeout", 15]),
    "launchers-cable": partial(fault, strike=lambda cluster, *_: cluster.cut(0), flags=["--outage-timeout", 15]),
    "restart": partial(restart, under_launch),
    "torchrun-restart": partial(restart, under_torchrun),
    "out-of-batches": partial(fault, "sys.exit()"),
    "never-starts": partial(bad_host, hang_at_login, "launch", "true"),
    "doctor-dead-host": partial(bad_host, unplug, "doctor"),
    **{
        f"launcher-{number.name}": signal_to_launcher(number)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
    },
    **{f"agent-{number.name}": signal_to_agent(number) for number in (signal.SIGTERM, signal.SIGKILL)},
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(MEASUREMENTS):
        sys.exit(f"unknown: {' '.join(unknown)}. Choose from: {' '.join(MEASUREMENTS)}")
    for name in sys.argv[1:] or MEASUREMENTS:
        print(f"{name}: {MEASUREMENTS[name]()}", flush=True)
