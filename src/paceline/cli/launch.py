"""`paceline launch`: choose a launcher, give it the job, and run it."""

from dataclasses import asdict, field, fields, make_dataclass
from typing import Annotated, Any

from typer import Argument, Exit, Option

from paceline import flags, log
from paceline.errors import InputError
from paceline.launch.launcher import Launcher, LocalLauncher, run_detached, run_in_foreground
from paceline.launch.platforms.ec2 import Ec2Launcher
from paceline.launch.platforms.kubernetes import KubernetesLauncher
from paceline.launch.platforms.mpi import MpiLauncher
from paceline.launch.platforms.sge import GridEngineLauncher
from paceline.launch.platforms.slurm import SlurmLauncher
from paceline.launch.platforms.ssh import SshLauncher
from paceline.launch.spec import JobFlags, SetupFlags

LAUNCHERS: dict[str, Any] = {
    "local": LocalLauncher,
    "ssh": SshLauncher,
    "mpi": MpiLauncher,
    "slurm": SlurmLauncher,
    "sge": GridEngineLauncher,
    "kubernetes": KubernetesLauncher,
    "ec2": Ec2Launcher,
}

# Launchers share a flag by giving a field the same name.
_FIELDS = {own.name: own for launcher in LAUNCHERS.values() for own in fields(launcher)}
_AllLauncherFlags: Any = make_dataclass(
    "AllLauncherFlags",
    [(name, own.type, field(default=own.default, metadata=own.metadata)) for name, own in _FIELDS.items()],
)


@flags.command
def launch(
    command: Annotated[list[str], Argument(metavar="COMMAND", help="What each worker runs. Flags go before it.")],
    job_flags: JobFlags,
    setup_flags: SetupFlags,
    *,
    detach: Annotated[bool, Option("--detach", help="Start the job, print its number, and leave it running.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print what would be run or created.")] = False,
    name: Annotated[
        str | None, Option("--launcher", metavar="|".join(LAUNCHERS), help="By default ssh with -H, else local.")
    ] = None,
    launcher_flags: _AllLauncherFlags,
) -> None:
    launcher = _make_launcher(name or ("ssh" if launcher_flags.hostfile else "local"), asdict(launcher_flags))
    hosts = launcher.known_hosts
    spec = job_flags.read(command, setup_flags.read(), sum(hosts.slots.values()) if hosts and hosts.source else None)
    launcher.plan(spec)
    if not spec.servers and (job_flags.env_server or (hosts and hosts.server_slots)):
        log.warning(f"warning: {'--env-server' if job_flags.env_server else 'role=server'} has no effect without -s K.")
    if dry_run:
        print(launcher.describe())
    else:
        raise Exit((run_detached if detach else run_in_foreground)(launcher))


def _make_launcher(name: str, values: dict[str, Any]) -> Launcher:
    """Raise if a flag was given that belongs only to other launchers."""
    if name == "yarn":
        raise InputError(
            "paceline does not run on YARN. Use `--launcher ssh -H HOSTFILE` on the same machines, "
            "or --launcher kubernetes, slurm, sge, mpi or ec2."
        )
    if name not in LAUNCHERS:
        raise InputError(f"--launcher must be one of {', '.join(LAUNCHERS)}, but got {name!r}.")
    given = {key: value for key, value in values.items() if value != _FIELDS[key].default}
    for key in given:
        owners = [owner for owner, launcher in LAUNCHERS.items() if key in launcher.__dataclass_fields__]
        if name not in owners:
            flag, others = flags.names_of(_FIELDS[key])[0], " or ".join(owners)
            raise InputError(f"--launcher {name} does not take {flag}. Remove it, or use --launcher {others}.")
    launcher: Launcher = LAUNCHERS[name](**given)
    return launcher
