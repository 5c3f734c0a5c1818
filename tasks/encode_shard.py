"""The `encode-shard` task."""

from prefect import task

from latentmill.core.messages import printable
from latentmill.fleet.sharding import Shard, label
from latentmill.fleet.working import ShardEncoder
from latentmill.tasks import UNCACHED, quoted
from latentmill.tasks.wording import worded_for_prefect


@task(name="encode-shard", task_run_name="encode-shard {episodes}", **UNCACHED)
def encode_shard(worker: ShardEncoder, shard: Shard, episodes: str) -> None:
    """Encode a shard's episodes, or the new tasks, on the worker's device. Check them, and write their files."""
    with worded_for_prefect():
        worker.encode(shard)


def run_encode_shard(worker: ShardEncoder, shard: Shard) -> None:
    encode_shard(quoted(worker), quoted(shard), printable(label(shard)))
