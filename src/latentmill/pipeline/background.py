"""Running an iterator on a thread of its own."""

import queue
import threading
from collections.abc import Generator, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_background(items: Iterator[T], ahead: int) -> Generator[T]:
    """Produce the items on another thread, a few ahead of the consumer."""
    ready: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(ahead)
    is_wanted = True

    def produce() -> None:
        try:
            for item in items:
                ready.put((item,))
                if not is_wanted:
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=produce, name="latentmill-reader", daemon=True)
    thread.start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item[0]
    finally:
        is_wanted = False
        while not ready.empty():
            ready.get()
        thread.join(timeout=3)  # it may be waiting out a server, and Ctrl-C should not
