"""Having Python's garbage collector run less often while many requests are open.

Each open request holds some hundreds of objects in the HTTP libraries. They live just long enough to count as old, and
so set off full collections that find nothing. Those took two fifths of the time of a sweep with 256 rows in flight.
"""

import gc

MANY_REQUESTS = 32
THRESHOLD = 50_000


class CollectorPace:
    def __init__(self) -> None:
        self._usual: tuple[int, ...] | None = None  # the thresholds to go back to, while ours is in force

    def follow(self, open_requests: int) -> None:
        """A threshold that the user has raised or turned off, before or meanwhile, is left alone."""
        first, *others = gc.get_threshold()
        if open_requests >= MANY_REQUESTS and not self._usual and 0 < first < THRESHOLD:
            self._usual = (first, *others)
            gc.set_threshold(THRESHOLD, *others)
        elif not open_requests and self._usual:
            if first == THRESHOLD:
                gc.set_threshold(*self._usual)
            self._usual = None
