"""A real IPython shell behind a pretend front end, which is much quicker than a kernel and a browser."""

import itertools
import logging
from types import SimpleNamespace

import mlx_notebook as mn
from mlx_notebook.chat.replies.feed import follow_ups
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.notebook.views.pump import pump
from mlx_notebook.sweeps.running.run import SweepRun


class FrontEnd:
    """Sends cell ids but no order, as VS Code does. A cell with no id is a console's input."""

    def __init__(self, shell):
        self.shell = shell
        self.outputs = {}
        self.page_messages = []
        self._cell = None
        self._request = {}
        shell.display_pub.publish = self._publish
        shell.kernel = SimpleNamespace(get_parent=lambda: self._request, log=logging.getLogger("kernel"))
        # ipywidgets 7 registers itself with the kernel as it is imported.
        shell.kernel.comm_manager = SimpleNamespace(register_target=lambda *_: None)

    def _publish(self, data, metadata=None, transient=None, update=False):
        output = {"data": data, "metadata": metadata or {}, "id": (transient or {}).get("display_id")}
        if not update:
            self.outputs[self._cell].append(output)
            return
        self.page_messages.append(transient["mlx_notebook"])
        if "marks" in (message := transient["mlx_notebook"]):
            self._mark_saved(message)
        for shown in itertools.chain(*self.outputs.values()):
            if shown["id"] == output["id"]:
                shown.update(output)

    def _mark_saved(self, message):
        """As js/extension/output-updates.js does, but only to the text."""
        for output in self.outputs[message["cell"]]:
            place, text = output["metadata"]["mlx_notebook"]["place"], output["data"]["text/plain"]
            text = text.removesuffix(place.get("mark", {}).get("suffix", "")) + (message["markup"] or {}).get(
                "suffix", ""
            )
            place = {key: value for key, value in place.items() if key != "mark"}
            place |= {"mark": message["markup"]} if message["markup"] else {}
            output["data"], output["metadata"] = {"text/plain": text}, {"mlx_notebook": {"place": place}}

    def attempt(self, source, cell=None, request=None):
        """Run a cell, and return its error if it has one."""
        self._cell, self.outputs[cell], self._request = cell, [], request or {}
        result = self.shell.run_cell(source, cell_id=cell)
        return result.error_before_exec or result.error_in_exec

    def run(self, source, cell=None):
        if error := self.attempt(source, cell):
            raise error
        return self.text(cell)

    def run_headless(self, source):
        """As nbval does. Returns the error, or else the output's text."""
        return self.attempt(source, None, {"content": {"allow_stdin": False}}) or self.text()

    def report(self, metadata):
        self._request = {"metadata": metadata, "content": {"silent": True}}
        self.shell.run_cell("pass", silent=True)

    def text(self, cell=None, kind="text/plain"):
        return "\n".join(output["data"].get(kind, "") for output in self.outputs.get(cell, []))


class Page:
    """A notebook in JupyterLab with the extension: it reports its cells with each run and after each change."""

    def __init__(self, front_end, **sources):
        self.front_end = front_end
        self.sources = sources
        self.order = list(sources)
        self.document = "notebook.ipynb"

    def put(self, cell, index, source=None):
        """Insert, move or restore a cell."""
        self.sources[cell] = source or self.sources[cell]
        self.order = [other for other in self.order if other != cell]
        self.order.insert(index, cell)
        self.report()

    def edit(self, cell, source):
        self.put(cell, self.order.index(cell), source)

    def delete(self, cell):
        self.order.remove(cell)
        self.report()

    def request(self):
        return {"metadata": self._metadata(), "content": {"allow_stdin": True}}

    def attempt(self, cell):
        return self.front_end.attempt(self.sources[cell], cell, self.request())

    def run(self, *cells):
        for cell in cells:
            if error := self.attempt(cell):
                raise error

    def run_all(self):
        self.run(*self.order)

    def report(self):
        pump.close()
        self.front_end.report(self._metadata())

    def next_stale(self, after=0):
        """What the kernel answers Run stale cells."""
        metadata = self._metadata()
        metadata["mlx_notebook"]["stale_after"] = after
        self.front_end.report(metadata)
        return self.front_end.page_messages[-1]["next_stale"]

    def run_stale(self):
        """As the extension's command does. Returns the cells that it ran, and why it stopped if it did."""
        ran, after = "", 0
        while (answer := self.next_stale(after)) and "obstacle" not in answer:
            self.run(cell := answer["cell"])
            ran, after = ran + cell, self.order.index(cell) + 1
        return ran, answer.get("obstacle")

    def change(self, cell, source):
        self.edit(cell, source)
        self.run(cell)

    def mark(self, cell):
        return self.text(cell).partition("\n[Stale: ")[2].removesuffix("]")

    def text(self, cell):
        # A sweep whose replies have all ended is graded and stored on another thread.
        for work in default_runtime.pending:
            if isinstance(work, SweepRun) and all(row.feed.ending for row in work.open_rows):
                work.wait()
        follow_ups.drain()
        pump.close()
        return self.front_end.text(cell)

    def stale(self):
        return "".join(cell for cell in self.order if "[Stale" in self.text(cell))

    def _metadata(self):
        cells = [
            {"id": cell, "number": number, "source": self._source(cell), "outputs": self._places(cell)}
            for number, cell in enumerate(self.order, 1)
        ]
        return {"mlx_notebook": {"version": 1, "document": self.document, "cells": cells}}

    def _source(self, cell):
        return self.sources[cell] if "%chat" in self.sources[cell] else ""

    def _places(self, cell):
        ours = (output["metadata"].get("mlx_notebook", {}) for output in self.front_end.outputs.get(cell, []))
        return [metadata["place"] for metadata in ours if "place" in metadata]


def chats(notebook, cells, **sources):
    """A page with a cell for each letter, which asks that letter unless it is given a source."""
    return Page(notebook, **{cell: sources.get(cell, f"%%chat\n{cell}") for cell in cells})


def asked(name="default"):
    return "".join(message["content"] for message in mn.sessions[name].messages if message["role"] != "assistant")


def last_request(engine):
    return "".join(message.text for message in engine.calls[-1].request.messages if message.role != "assistant")
