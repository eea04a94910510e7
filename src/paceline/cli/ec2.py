"""`paceline ec2`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

app = Typer(help="List, fetch and remove what jobs have on EC2.", no_args_is_help=True, rich_markup_mode=None)


@app.command("list")
def list_clusters() -> None:
    """List what paceline has in the region, one line for each job."""
    from paceline.launch.platforms.ec2.aws import Aws
    from paceline.launch.platforms.ec2.cluster import (
        find_clusters,
        tabulate_clusters,
    )

    aws = Aws()
    clusters = find_clusters(aws)
    print(tabulate_clusters(clusters) if clusters else f"paceline has nothing in {aws.region}.")


@app.command()
def fetch(
    name: Annotated[str | None, Argument(metavar="[CLUSTER]", help="By default, each that holds results.")] = None,
    ssh_from: Annotated[
        str | None, Option(metavar="ADDRESS", help="This machine's IPv4 address, if it has changed since the launch.")
    ] = None,
    into: Annotated[
        Path | None, Option(metavar="FOLDER", help="By default, the folder that the job was launched from.")
    ] = None,
) -> None:
    """Start the instances that were kept for their results, fetch those, and remove the cluster."""
    from paceline.launch.platforms.ec2.aws import Aws
    from paceline.launch.platforms.ec2.cluster import (
        Recovery,
        choose_clusters,
        find_clusters,
    )

    aws = Aws()
    clusters = choose_clusters(find_clusters(aws), [name] if name else [], aws.region)
    clusters = [cluster for cluster in clusters if name or (cluster.job and cluster.may_hold_results)]
    if not clusters:
        print(f"no job of this machine has left results in {aws.region}.")
    for cluster in clusters:
        Recovery(aws, cluster, ssh_from).run(into)


@app.command()
def remove(
    names: Annotated[list[str] | None, Argument(metavar="[CLUSTER]...", help="By default, those left over.")] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
    discard_results: Annotated[
        bool, Option("--discard-results", help="Remove also those that may hold results which were not fetched.")
    ] = False,
) -> None:
    """Remove what jobs have left behind."""
    from paceline.launch.platforms.ec2 import confirm
    from paceline.launch.platforms.ec2.aws import Aws
    from paceline.launch.platforms.ec2.cluster import (
        choose_clusters,
        find_clusters,
        remove_clusters,
        tabulate_clusters,
        without_results,
    )

    aws = Aws()
    clusters = choose_clusters(find_clusters(aws), names or [], aws.region)
    if not discard_results:
        clusters = without_results(clusters, bool(names))
    print(tabulate_clusters(clusters) if clusters else f"there is nothing to remove in {aws.region}.", flush=True)
    if clusters and not yes:
        confirm("Remove them?")
    remove_clusters(aws, clusters)
