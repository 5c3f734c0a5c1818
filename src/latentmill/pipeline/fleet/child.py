"""What a child does: load each model once, and take shards until none is left."""

from collections.abc import Callable
from contextlib import closing

from latentmill.pipeline.fleet.board import Board, Ticket
from latentmill.pipeline.fleet.shards import Shard
from latentmill.pipeline.worker import Worker


def take_shards(
    ticket: Ticket,
    is_wanted: Callable[[], bool],
    encode: Callable[[Worker, Shard], None] = Worker.encode,
    device: str | None = None,
    batch_size: int | None = None,
) -> int:
    """Return the number of episodes taken. `is_wanted` tells whether the parent still lives."""
    if (board := Board.find(ticket)) is None:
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
