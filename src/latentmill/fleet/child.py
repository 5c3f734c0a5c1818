"""What a child does: load each model once, and take shards until none is left."""

from collections.abc import Callable
from contextlib import closing

from latentmill.fleet.shards import Shard
from latentmill.fleet.work_queue import Assignment, WorkQueue
from latentmill.pipeline.encoding.worker import Worker


def take_shards(
    ticket: Assignment,
    is_wanted: Callable[[], bool],
    encode: Callable[[Worker, Shard], None] = Worker.encode,
    device: str | None = None,
    batch_size: int | None = None,
) -> int:
    """Return the number of episodes taken. `is_wanted` tells whether the parent still lives."""
    if (board := WorkQueue.find(ticket)) is None:
        return 0
    episodes = 0
    with closing(Worker(board.plan, device, batch_size)) as worker:
        worker.check()
        if board.is_retry:
            worker.load()
        while is_wanted() and (index := board.claim(ticket.child)) is not None:
            encode(worker, board.shards[index])
            board.finish(index)
            episodes += len(board.shards[index])
    return episodes
