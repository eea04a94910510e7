"""`paceline doctor`"""

import asyncio
import json
import math
from dataclasses import dataclass
from pathlib import Path

from typer import Exit

from paceline.errors import InputError
from paceline.flags import command, option
from paceline.launch.doctor import diagnose
from paceline.launch.doctor.display import show_findings
from paceline.launch.doctor.findings import findings_as_json
from paceline.launch.launcher import LocalLauncher
from paceline.launch.model_shapes import read_model
from paceline.launch.platforms.ssh import SshLauncher
from paceline.launch.spec import HOSTFILE_FLAG, SSH_COMMAND_FLAG, SetupFlags
from paceline.plan.cost import Workload


@dataclass(frozen=True)
class DoctorFlags:
    hostfile: Path | None = HOSTFILE_FLAG
    ssh_command: str | None = SSH_COMMAND_FLAG
    data: list[str] | None = option("A file or folder that must be the same on every host. Repeatable.", "PATH")
    model: str | None = option("Predict the scaling of a model, such as resnet50, gpt2 or 25.6M.", "NAME|FOLDER|COUNT")
    batch_size: int | None = option("With --model: one worker's batch size.", "N", low=1, high=10**9)
    step_time: float | None = option("With --model: the time of one batch on one worker alone.", "SECONDS")
    accumulation_steps: int | None = option("With --model: the batches in one optimizer step.", "N", low=1, high=10**6)
    json: bool = option("Print the findings as JSON.", default=False)

    def workload(self) -> Workload | None:
        if (self.model, self.batch_size, self.step_time, self.accumulation_steps) == (None,) * 4:
            return None
        if not (self.model and self.batch_size and self.step_time and 1e-6 <= self.step_time < math.inf):
            raise InputError("a prediction needs all of --model, --batch-size and a positive --step-time.")
        count, shapes = read_model(self.model)
        return Workload(4 * count, self.batch_size, self.step_time, self.accumulation_steps or 1, tuple(shapes))


@command
def doctor(flags: DoctorFlags, setup_flags: SetupFlags) -> None:
    setup = setup_flags.read()
    if flags.ssh_command and not flags.hostfile:
        raise InputError("--ssh-command needs hosts. List them with -H, or remove it to check this machine.")
    launcher = SshLauncher(flags.hostfile, flags.ssh_command) if flags.hostfile else LocalLauncher()
    findings = asyncio.run(diagnose(launcher, launcher.known_hosts, setup, flags.data or [], flags.workload()))
    if flags.json:
        print(json.dumps(findings_as_json(findings), indent=2))
    else:
        show_findings(findings)
    raise Exit(0 if findings.ok else 1)
