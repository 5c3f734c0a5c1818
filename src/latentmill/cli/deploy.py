"""`latentmill deploy`."""

import json
import shlex
from dataclasses import asdict

import click

from latentmill.cli.output import json_option, say, table


@click.command()
@click.argument("job", metavar="JOB.yaml")
@json_option
def deploy(job: str, as_json: bool) -> None:
    """Create or update the job's work pools, deployments and schedule on the Prefect server."""
    from latentmill.flows import deploying

    result = deploying.deploy(job)
    say(table([(change, thing) for thing, change in result.changes.items()]), err=True)
    say((f"Warning: {warning}" for warning in result.warnings), err=True)
    if as_json:
        click.echo(json.dumps(asdict(result)))
        return
    say(["", "Start these workers, with PREFECT_API_URL set. Number the GPUs of each machine from 0:"])
    say(f"  {command}" for command in result.workers)
    say(["", "To run it now:", f"  prefect deployment run {shlex.quote(result.deployment)}"])
