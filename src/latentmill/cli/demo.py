"""`latentmill demo`: draw a few episodes, encode them through the Prefect flow, and read them back."""

import os
from pathlib import Path

import click

from latentmill.cli.dataset_commands import describe_version
from latentmill.cli.output import say
from latentmill.report.summary import summary

JOB = """\
source:
  path: episodes.h5
store: .
datasets:
  dinov2:
    encoder: vit
    weights: facebook/dinov2-small
    resize: [224, 224]
"""


@click.command()
@click.argument("folder", default="out/demo", type=click.Path(file_okay=False, path_type=Path))
def demo(folder: Path) -> None:
    """Draw a few episodes into FOLDER (out/demo), encode them with DINOv2, and read them back."""
    # Turn Prefect's telemetry off. This has to happen before Prefect is imported.
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    from latentmill.cache.cache import open as open_dataset
    from latentmill.cli.drawing import draw_episodes
    from latentmill.filesystems.disk import Disk
    from latentmill.flows.encoding import encode_with_any_server
    from latentmill.store.version import Version

    # Files that exist are left alone, so a second demo shows a run with nothing to do.
    Disk().create(str(folder / "episodes.h5"), draw_episodes([24, 17, 30, 21]))
    Disk().create(str(folder / "job.yaml"), JOB.encode())
    say([f"Encoding {folder / 'job.yaml'} through the Prefect flow, whose server takes a moment to start."], err=True)
    report = encode_with_any_server(str(folder / "job.yaml"))
    say(summary(report), err=True)

    uri = report.datasets["dinov2"].uri
    say(["", *describe_version(Version.named(uri)), "", f">>> cache = latentmill.open({uri!r})"])
    episode = open_dataset(uri)[0]
    for name in ("latents", "actions"):
        say([f">>> cache[0][{name!r}].shape", str(episode[name].shape)])
