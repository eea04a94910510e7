"""One training run on hosts that are killed, frozen, unplugged and rebooted at random, rank 0's and the server's too.

As root, from the project's folder:

    python -m benchmarks.soak [--faults 50] [--seed 0]

The launcher, three workers and a server each have a test host with a real sshd, and a disk that a reboot erases. The
model's weights count how often each example was trained on. The test passes if the job succeeds, every count is right,
no short outage has restarted the job, and no process or temporary file is left.
"""

import argparse
import os
import random
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from tests.launch import counting_loop
from tests.launch.runs import User, wait_until
from tests.support.cluster import command_line, ssh_cluster

OUTAGE_SECONDS = 20
WORKERS, SERVER_HOST = 3, 4
PATIENCE_SECONDS = 300


class Soak:
    def __init__(self, user, cluster, seed):
        self.user, self.cluster, self.random = user, cluster, random.Random(seed)
        self.lines, self.steps, self.starts = [], [], 0
        self.first_host, self.workers = 1, 0
        hosts = [*cluster.hosts[1:SERVER_HOST], f"{cluster.hosts[SERVER_HOST]} role=server"]
        (user.folder / "hosts").write_text("\n".join(hosts))
        flags = f"-s 1 --max-restarts 1000 --min-workers 1 --outage-timeout {OUTAGE_SECONDS} --stop-timeout 5".split()
        command = counting_loop.command(cluster)
        self.launcher = user.start("launch", *cluster.flags("hosts"), *flags, *command, stderr=subprocess.STDOUT)
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self):
        for line in self.launcher.stdout:
            self.lines.append(line)
            if match := re.match(r"\[(\S+) rank 0\] step (\d+) on (\d+) workers", line):
                self.first_host, self.workers = self.cluster.hosts.index(match[1]), int(match[3])
                self.steps.append(int(match[2]))
            else:
                self.starts += line.startswith("paceline: job 1:")
                print(f"    {line}", end="", flush=True)

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.launcher.poll() is not None, PATIENCE_SECONDS)
        assert self.launcher.poll() is None, "the job has ended"

    def await_training(self, starts=0, steps=12):
        """Until the job has been started that often, and has then taken enough steps for a checkpoint."""
        self.wait_for(lambda: self.starts >= starts)
        taken = len(self.steps)
        self.wait_for(lambda: len(self.steps) >= taken + steps)

    def await_every_host(self):
        def has_all():
            announced = next(line for line in reversed(self.lines) if line.startswith("paceline: job 1:"))
            return f"on {WORKERS + 1} hosts" in announced

        self.wait_for(has_all)
        self.await_training()

    def choose_host(self):
        role = self.random.choice(["rank 0's host", "another worker's host", "the server's host"])
        others = [index for index in range(1, SERVER_HOST) if index != self.first_host]
        other = self.random.choice(others)
        return role, {"rank 0's host": self.first_host, "the server's host": SERVER_HOST}.get(role, other)

    def briefly(self, begin, end):
        starts = self.starts
        begin()
        time.sleep(self.random.uniform(1, 0.7 * OUTAGE_SECONDS))
        end()
        self.await_training()
        assert self.starts == starts, "a short outage restarted the job"

    def until_left_out(self, begin, end):
        starts = self.starts
        begin()
        self.await_training(starts + 1)
        end()

    def kill_process(self, index):
        commands = {pid: command_line(pid) for pid in self.cluster.pids(index)}
        (pid,) = (pid for pid, command in commands.items() if re.search("counting_loop|paceline serve", command))
        self.until_left_out(lambda: os.kill(pid, signal.SIGKILL), lambda: None)

    def freeze(self, index, how):
        how(lambda: self.cluster.signal(index, signal.SIGSTOP), lambda: self.cluster.signal(index, signal.SIGCONT))

    def unplug(self, index, how):
        how(lambda: self.cluster.cut(index), lambda: self.cluster.mend(index))

    def reboot(self, index):
        self.until_left_out(lambda: self.cluster.crash(index), lambda: self.cluster.boot(index))

    def cut_power(self, index):
        self.unplug(index, lambda cut, mend: self.until_left_out(lambda: (cut(), self.cluster.crash(index)), mend))
        self.cluster.boot(index)

    def suspend_launcher(self):
        send = self.launcher.send_signal
        self.briefly(lambda: send(signal.SIGSTOP), lambda: send(signal.SIGCONT))

    def lose_launcher(self):
        """The workers save by themselves, so the restart repeats no step."""
        starts, taken = self.starts, len(self.steps)
        self.cluster.cut(0)
        self.wait_for(lambda: any("waiting up to" in line for line in self.lines[-3:]))
        self.cluster.mend(0)
        self.await_training(starts + 1)
        assert self.steps[taken - 1 :] == sorted(set(self.steps[taken - 1 :])), "the workers did not save"

    def strike(self):
        """Inject one fault, and return its name once the job has recovered from it."""
        role, index = self.choose_host()
        faults = {
            f"kill a process on {role}": (3, lambda: self.kill_process(index)),
            f"freeze {role} briefly": (3, lambda: self.freeze(index, self.briefly)),
            f"freeze {role} past the timeout": (1, lambda: self.freeze(index, self.until_left_out)),
            f"unplug {role} briefly": (3, lambda: self.unplug(index, self.briefly)),
            f"unplug {role} past the timeout": (1, lambda: self.unplug(index, self.until_left_out)),
            f"reboot {role}": (2, lambda: self.reboot(index)),
            f"cut the power of {role}": (1, lambda: self.cut_power(index)),
            "suspend the launcher briefly": (1, self.suspend_launcher),
            "unplug the launcher briefly": (1, lambda: self.unplug(0, self.briefly)),
            "unplug the launcher past the timeout": (1, self.lose_launcher),
        }
        (name,) = self.random.choices(list(faults), [weight for weight, _ in faults.values()])
        print(f"{time.strftime('%X')} {name}, after step {self.steps[-1]}", flush=True)
        faults[name][1]()
        self.await_every_host()
        return name

    def finish(self):
        (self.user.folder / "finish").touch()
        assert self.launcher.wait(PATIENCE_SECONDS) == 0
        self.reader.join()
        assert any(counting_loop.ALL_COUNTED in line for line in self.lines)
        wait_until(lambda: not self.user.processes(), 2 * OUTAGE_SECONDS)
        for index in range(self.cluster.size):
            left = subprocess.check_output(self.cluster.on(index, "find", "/run", "-name", "paceline-*"), text=True)
            assert not left, f"left on {self.cluster.hosts[index]}: {left}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ssh_cluster(SERVER_HOST + 1, Path(folder)) as cluster:
        # So that a reboot empties a host's temporary folder, as a real one does.
        with (cluster.folder / "sshd_config").open("a") as config:
            config.write("SetEnv TMPDIR=/run\n")
        cluster.shut_down()
        cluster.boot(*range(cluster.size))
        user = User(Path(folder), cluster)
        try:
            soak = Soak(user, cluster, args.seed)
            soak.await_training()
            faults = Counter(soak.strike() for _ in range(args.faults))
            soak.finish()
        finally:
            user.clean_up()
    for name, count in sorted(faults.items()):
        print(f"{count:3} x {name}")
    repeated = len(soak.steps) - len(set(soak.steps))
    print(f"passed: {args.faults} faults, {soak.starts} starts, {soak.steps[-1]} steps, {repeated} of them repeated")


if __name__ == "__main__":
    main()
