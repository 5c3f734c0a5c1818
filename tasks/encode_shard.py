"""The `encode-shard` task."""

from prefect import task

from latentmill.core.text import printable
from latentmill.fleet.shards import Shard, label
from latentmill.pipeline.encoding.worker import Worker
from latentmill.tasks import UNCACHED, quoted


@task(name="encode-shard", task_run_name="encode-shard {episodes}", **UNCACHED)
def encode_shard(worker: Worker, shard: Shard, episodes: str) -> None:
    """Encode a shard's episodes on the worker's device, check them, and write their shard files and receipts."""
    worker.encode(shard)


def run_encode_shard(worker: Worker, shard: Shard) -> None:
    encode_shard(quoted(worker), quoted(shard), printable(label(shard)))
