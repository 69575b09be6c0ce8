"""An engine with no model. It echoes the last message, or leaves each request for the test to finish."""

import math
import re
import threading
import time
import weakref

from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.filesystem.model_folders import is_named
from mlx_notebook.protocol.backend import Capabilities, Feature, Status
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import (
    Alternative,
    Called,
    Cancelled,
    Delta,
    Ending,
    Failed,
    Finished,
    Progress,
    Started,
    Token,
)
from mlx_notebook.protocol.messages import ToolCall
from mlx_notebook.protocol.scores import likeliest
from mlx_notebook.protocol.tools import call_id


class Call:
    def __init__(self, request, emit):
        self.request, self._listener = request, emit
        self.cancelled = self.ended = False
        self._lock = threading.RLock()
        self.contents = [message.text for message in request.messages]
        emit(Started(tuple(" ".join(self.contents).encode()), 0, "Scripted.", request.options.prefill))

    def emit(self, event):
        """Pass the event on, unless the request has ended."""
        with self._lock:
            if self.ended:
                return
            if not isinstance(event, Ending):
                self._listener(event)
                return
            self.ended, self.cancelled = True, isinstance(event, Cancelled)
        self._listener(event)

    def cancel(self, note=""):
        self.emit(Cancelled(note))

    def say(self, text, thinking=False):
        token = Token(len(text), text, -0.5, (Alternative(len(text), text, -0.5), Alternative(0, "other", -2.0)))
        self.emit(Delta(thinking=text, token=token) if thinking else Delta(text, token=token))

    def finish(self, text="", cause="end"):
        if text:
            self.say(text)
        self.emit(Finished(cause))

    def score(self, scores):
        """Finish an `among` request with one log probability for each text."""
        options = self.request.options
        self.emit(Delta(options.prefill))
        self.say(options.among[likeliest(scores)].removeprefix(options.prefill))
        self.emit(Finished("end", scores=tuple(scores)))

    def fail(self, message="It broke. Try again."):
        self.emit(Failed(ChatError(message)))

    def echo(self, pause):
        """A word a token. Text before `|||` is reasoning, the word FAIL fails the reply, and a stop ends it."""
        self.emit(Progress("prefill", done=1, total=2))
        if self.request.options.among and "FAIL" not in self.contents[-1]:
            self.score(list(map(self._score_of, self.request.options.among)))
            return
        if self.request.tools and self._call_tools():
            return
        thinking, _, answer = self.contents[-1].rpartition("|||")
        limit = self.request.options.max_tokens
        words = [(word, part is thinking) for part in (thinking, answer) for word in re.findall(r"\s*\S+", part)]
        if prefill := self.request.options.prefill:
            self.emit(Delta(prefill))
        began, said = time.perf_counter(), ""
        for count, (word, is_thinking) in enumerate(words[:limit], 1):
            time.sleep(max(began + count * pause - time.perf_counter(), 0))
            if self.cancelled:
                return
            if word.strip() == "FAIL":
                self.fail()
                return
            if not is_thinking:
                said += word
                if stops := [said.index(stop) for stop in self.request.options.stop if stop in said]:
                    self.finish(said[len(said) - len(word) : min(stops)], "stop")
                    return
            self.say(word, is_thinking)
        self.finish(cause="max_tokens" if limit and len(words) > limit else "end")

    def _call_tools(self):
        """Make the question's calls, each a line such as `CALL add {"a": 1}`. With AGAIN, make them at every step."""
        messages = self.request.messages
        asked = next(message.text for message in reversed(messages) if message.role == "user")
        calls = re.findall(r"CALL (\S+) (.*)", asked)
        if not calls or (messages[-1].result and "AGAIN" not in asked):
            return False
        self.say(asked.partition("CALL")[0].strip())
        numbered = enumerate(calls, 1 + sum(len(message.calls) for message in messages))
        self.emit(Called(tuple(ToolCall(call_id(number), *call) for number, call in numbered)))
        self.finish()
        return True

    def _score_of(self, text):
        """-10, and 1 more for each time that the last message has the text."""
        if not text.startswith(self.request.options.prefill):
            return -math.inf
        return min(self.contents[-1].count(text) - 10.0, 0.0)


class ScriptedEngine:
    default_model = "scripted"
    capabilities = Capabilities(frozenset(Feature))

    def __init__(self, pause=0.0, keep_calls=True):
        self.calls = []
        self.manual = False
        self.identity = None  # With one, its replies are reused from kept runs.
        self.pause = pause
        self._keep_calls = keep_calls
        self._open = weakref.WeakSet()  # An open call is kept alive by `calls`, its thread or whoever may cancel it.
        self._loaded = set()

    def submit(self, request, emit):
        call = Call(request, emit)
        self._open.add(call)
        self._loaded.add(request.model)
        if self._keep_calls:
            self.calls.append(call)
        if self.pause:
            threading.Thread(target=call.echo, args=[self.pause], daemon=True).start()
        elif not self.manual:
            call.echo(0)
        return call.cancel

    def token_labels(self, model, ids):
        return [chr(id) for id in ids]

    def identify(self, model):
        return self.identity

    def status(self):
        return Status("scripted")

    def forget(self):
        return 0

    def configure(self, settings):
        pass

    def unload(self, name):
        named = {model for model in self._loaded if is_named(model, name)}
        self._loaded -= named
        self._cancel(name, "its model was unloaded")
        return bool(named)

    def close(self):
        self._cancel(None, "the engine was closed")

    def _cancel(self, name, note):
        for call in list(self._open):
            if is_named(call.request.model, name):
                call.cancel(note)


def install(**options):
    runtime.shut_down()
    runtime.router.started_engine = ScriptedEngine(**options)
    return runtime.router.started_engine
