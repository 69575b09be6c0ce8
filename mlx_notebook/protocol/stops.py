"""Stop strings, caught in streaming text."""

from collections.abc import Iterable


def unfinished_marker(text: str, markers: Iterable[str]) -> int:
    """The length of the longest end of `text` that could grow into one of the markers."""
    sizes = (
        size
        for marker in markers
        for size in range(1, min(len(marker) - 1, len(text)) + 1)
        if marker.startswith(text[-size:])
    )
    return max(sizes, default=0)


class StopFilter:
    """Passes text on up to the first stop string, and holds back any end that could still become one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def feed(self, text: str) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = len(text) - unfinished_marker(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text that was still held back when the reply ended."""
        held, self._held = self._held, ""
        return held
