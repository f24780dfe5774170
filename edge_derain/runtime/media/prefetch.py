"""A bounded queue that a background thread fills from an iterator."""

from __future__ import annotations

import threading
from collections import deque
from typing import Generic, Iterable, Iterator, TypeVar

Item = TypeVar("Item")
INFERENCE_THREAD_NAME = "edge-derain model"
"""The name of inference threads, which can block for minutes while a network compiles."""


class PrefetchQueue(Generic[Item]):
    """Yields `items`, then re-raises the producer's exception. Buffers up to `max_size` items."""

    def __init__(
        self,
        items: Iterable[Item],
        max_size: int = 1,
        name: str | None = None,
    ) -> None:
        self._max_size = max_size
        self._items: deque[Item] = deque()
        self._condition = threading.Condition()
        self._has_ended = False
        self._error: Exception | None = None
        # A daemon thread, because a blocking read from a pipe or camera cannot be interrupted.
        self._thread = threading.Thread(None, self._run_producer, name, (items,), daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[Item]:
        while (item := self.pop()) is not None:
            yield item

    @property
    def is_exhausted(self) -> bool:
        """Whether the producer has ended, and no item or exception is pending."""
        with self._condition:
            return self._has_ended and not self._items and not self._error

    def peek(self, timeout: float | None = None) -> Item | None:
        """Return the next item without removing it, or None on timeout or exhaustion."""
        with self._condition:
            self._condition.wait_for(lambda: self._items or self._has_ended, timeout)
            if self._error and not self._items:
                raise self._error
            return self._items[0] if self._items else None

    def pop(self, timeout: float | None = None) -> Item | None:
        """Remove and return the next item, or None on timeout or exhaustion."""
        with self._condition:
            if self.peek(timeout) is None:
                return None
            self._condition.notify_all()
            return self._items.popleft()

    def close(self, timeout: float = 0) -> None:
        """Discard the queued items, stop iteration, and join the producer thread.

        Waits at most `timeout` seconds. The producer exits when it next tries to enqueue an item.
        """
        with self._condition:
            self._has_ended = True
            self._items.clear()
            self._condition.notify_all()
        self._thread.join(min(timeout, threading.TIMEOUT_MAX))

    def _run_producer(self, items: Iterable[Item]) -> None:
        try:
            for item in items:
                if not self._enqueue_item(item):
                    break
        except Exception as error:
            self._error = error
        with self._condition:
            self._has_ended = True
            self._condition.notify_all()

    def _enqueue_item(self, item: Item) -> bool:
        with self._condition:
            self._condition.wait_for(lambda: len(self._items) < self._max_size)
            if not self._has_ended:
                self._items.append(item)
                self._condition.notify_all()
            return not self._has_ended
