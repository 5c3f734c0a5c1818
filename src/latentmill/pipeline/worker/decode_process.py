"""What a decode process does, and the messages between it and the model's process."""

import os
import queue
import sys
import threading
import time
from collections.abc import Collection
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from latentmill.core.episode import Yuv
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.chunks import Chunk, Feeds, Reading
from latentmill.pipeline.worker.reader import Reader
from latentmill.pipeline.worker.ring import Filled, Ring
from latentmill.sources.filetypes.video_file import DECODER_THREADS
from latentmill.sources.prefetch import Prefetcher

LONGEST_SILENCE = 0.1  # seconds, after which a slot is sent even if it is not full


class ReadOrder(NamedTuple):
    """Episodes to read. They are neighbours, since those often share a file or a compressed chunk."""

    readings: list[Reading]
    threads: int


class Opened(NamedTuple):
    facts: dict[str, Any]  # the fields of its Reading
    needs_answer: bool  # whether the decoder waits for its Feeds


class Decoded(NamedTuple):
    """A Chunk without its Reading, which the model's process has."""

    datasets: tuple[str, ...]
    camera: str
    start: int
    frames: Filled | np.ndarray
    yuv: Yuv | None
    held_bytes: int


class Closed(NamedTuple):
    facts: dict[str, Any]  # the fields of its Reading that `Opened` did not settle


class _Outbox:
    """Fills a slot with consecutive frames of one camera, since each message takes the model's process some time."""

    def __init__(self, ring: Ring, connection: Connection) -> None:
        self._ring, self._connection = ring, connection
        self._unsent: Chunk | None = None  # its frames lie in the slot
        self._sent_at = time.monotonic()

    def allocate(self, shape: tuple[int, ...]) -> np.ndarray:
        self.send()
        return self._ring.allocate(shape)

    def add(self, chunk: Chunk) -> None:
        frames, start = chunk.frames, chunk.start
        own = self._unsent
        if own and (own.datasets, own.camera, own.start + len(own.frames)) != (chunk.datasets, chunk.camera, start):
            self.send()
        while len(frames):
            first, slot = (
                self._unsent or replace(chunk, start=start),
                self._ring.allocate(frames.shape[1:], frames.dtype.str),
            )
            filled = start - first.start
            count = min(len(frames), len(slot) - filled)
            slot[filled : filled + count] = frames[:count]  # NumPy copies nothing if they were decoded into this place
            self._unsent, frames, start = replace(first, frames=slot[: filled + count]), frames[count:], start + count
            if filled + count == len(slot) or time.monotonic() - self._sent_at > LONGEST_SILENCE:
                self.send()

    def show_life(self) -> None:
        if time.monotonic() - self._sent_at > LONGEST_SILENCE:
            self._connection.send(None)
            self._sent_at = time.monotonic()

    def send(self) -> None:
        if own := self._unsent:
            frames = self._ring.put(own.frames)
            self._connection.send(Decoded(own.datasets, own.camera, own.start, frames, own.yuv, own.held_bytes))
            self._unsent, self._sent_at = None, time.monotonic()


class DecodeProcess:
    def __init__(self, connection: Connection, plan: Plan, may_reuse: Collection[str], ring: Ring) -> None:
        self._connection, self._may_reuse, self._ring = connection, may_reuse, ring
        self._reader, self._prefetcher = Reader(plan, may_reuse), Prefetcher()
        self._orders, self._answers = queue.SimpleQueue[ReadOrder](), queue.SimpleQueue[Feeds]()
        self._feeds: Feeds = {}  # of the datasets whose answer is always the same
        self._is_opened = False

    @classmethod
    def serve(cls, *arguments: Any) -> None:
        """Read episodes until the process is killed."""
        decoder = cls(*arguments)
        threading.Thread(target=decoder._listen, name="latentmill-orders", daemon=True).start()
        while order := decoder._orders.get():
            DECODER_THREADS.set(order.threads)
            for reading in order.readings:
                decoder._prefetcher.advance()
                decoder._read(reading)

    def _read(self, reading: Reading) -> None:
        self._is_opened = False
        outbox = _Outbox(self._ring, self._connection)
        for chunk in self._reader.read(reading, self._ask, outbox.allocate):
            if chunk:
                outbox.add(chunk)
            else:
                outbox.show_life()
        outbox.send()
        self._connection.send(Closed(reading.findings() if self._is_opened else vars(reading)))
        reading.columns = {}  # its order lives on

    def _ask(self, reading: Reading) -> Feeds:
        self._is_opened, is_known = True, reading.selections.keys() <= self._feeds.keys()
        self._connection.send(Opened(vars(reading), not is_known))
        if is_known:
            return {key: feed for key, feed in self._feeds.items() if feed.dataset in reading.selections}
        feeds = self._answers.get()
        self._feeds |= {key: feed for key, feed in feeds.items() if feed.dataset not in self._may_reuse}
        if any(feed.preprocessing for feed in feeds.values()):
            sys.modules["torch"].set_num_threads(DECODER_THREADS.get())
        return feeds

    def _listen(self) -> None:
        """On a thread, so that the model's process never waits to send, and the next files are fetched early."""
        try:
            while True:
                if isinstance(message := self._connection.recv(), ReadOrder):
                    self._prefetcher.expect(reading.ref for reading in message.readings)
                    self._orders.put(message)
                else:
                    self._answers.put(message)
        finally:
            os._exit(1)
