"""The `encode-shard` task."""

from prefect import task

from latentmill.core.text import printable
from latentmill.fleet.child import ShardEncoder, encode_observed
from latentmill.fleet.shards import Shard, label
from latentmill.pipeline.worker.worker import Observer
from latentmill.tasks import UNCACHED, quoted


@task(name="encode-shard", task_run_name="encode-shard {episodes}", **UNCACHED)
def encode_shard(worker: ShardEncoder, shard: Shard, observe: Observer, episodes: str) -> None:
    """Encode a shard's episodes, or the new tasks, on the worker's device. Check them, and write their files."""
    encode_observed(worker, shard, observe)


def run_encode_shard(worker: ShardEncoder, shard: Shard, observe: Observer) -> None:
    encode_shard(quoted(worker), quoted(shard), quoted(observe), printable(label(shard)))
