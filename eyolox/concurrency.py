"""An ordered, bounded `map` on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    worker_count: int = 3,
    should_flush: Callable[[Item], bool] = lambda _: False,
) -> Generator[Result]:
    """Yield `function(item)` in order, with at most `worker_count` items pending.

    After an item for which `should_flush` is true, all pending results are yielded at once.
    """
    pending_futures: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        for item in items:
            pending_futures.append(pool.submit(function, item))
            max_pending = 0 if should_flush(item) else worker_count - 1
            while len(pending_futures) > max_pending or (
                pending_futures and pending_futures[0].done()
            ):
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
