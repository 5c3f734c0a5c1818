"""Running iterators on threads of their own."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")


def in_background(produce: Callable[[S], Iterator[T]], inputs: Iterable[S], threads: int, ahead: int) -> Generator[T]:
    """Yield the items that `produce` gives for each input. Items of different inputs may be interleaved."""
    ready: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(ahead)
    waiting = deque(inputs)
    is_wanted = True

    def put(item: tuple[T] | BaseException | None) -> bool:
        while is_wanted:
            with suppress(queue.Full):
                ready.put(item, timeout=0.1)
                return True
        return False

    def work() -> None:
        try:
            while (taken := _next(waiting)) and all(put((item,)) for item in produce(taken[0])):
                pass
            put(None)
        except BaseException as error:
            put(error)

    running = [threading.Thread(target=work, name="latentmill-reader", daemon=True) for _ in range(threads)]
    for thread in running:
        thread.start()
    try:
        for _ in running:
            while (item := ready.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                yield item[0]
    finally:
        is_wanted = False
        deadline = time.monotonic() + 3  # a thread may be waiting for a server, and Ctrl-C must not wait for it
        for thread in running:
            thread.join(max(0, deadline - time.monotonic()))


def _next(waiting: deque[S]) -> tuple[S] | None:
    with suppress(IndexError):
        return (waiting.popleft(),)
    return None


def in_turns(items: Iterator[T], turns: threading.Semaphore) -> Iterator[T]:
    """Produce each item while holding one of the `turns`."""
    while True:
        with turns:
            produced = list(islice(items, 1))
        if not produced:
            return
        yield produced[0]
