"""An engine with no model. It echoes the last message, or leaves each request for the test to finish."""

import re
import threading
import time

from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.protocol.backend import Capabilities, Feature, Status
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Alternative, Cancelled, Delta, Failed, Finished, Progress, Started, Token


class Call:
    def __init__(self, request, emit):
        self.request, self.emit = request, emit
        self.cancelled = False
        self.contents = [message.text for message in request.messages]
        emit(Started(tuple(" ".join(self.contents).encode()), 0, "Scripted."))

    def cancel(self):
        self.cancelled = True
        self.emit(Cancelled(""))

    def say(self, text, thinking=False):
        token = Token(len(text), text, -0.5, (Alternative(len(text), text, -0.5), Alternative(0, "other", -2.0)))
        self.emit(Delta(thinking=text, token=token) if thinking else Delta(text, token=token))

    def finish(self, text="", cause="end"):
        if text:
            self.say(text)
        self.emit(Finished(cause))

    def fail(self, message="It broke. Try again."):
        self.emit(Failed(ChatError(message)))

    def echo(self, pause):
        """A word a token. Text before `|||` is reasoning, and the word FAIL fails the reply."""
        self.emit(Progress("prefill", done=1, total=2))
        thinking, _, answer = self.contents[-1].rpartition("|||")
        limit = self.request.options.max_tokens
        words = [(word, part is thinking) for part in (thinking, answer) for word in re.findall(r"\s*\S+", part)]
        began = time.perf_counter()
        for count, (word, is_thinking) in enumerate(words[:limit], 1):
            time.sleep(max(began + count * pause - time.perf_counter(), 0))
            if self.cancelled:
                return
            if word.strip() == "FAIL":
                self.fail()
                return
            self.say(word, is_thinking)
        self.finish(cause="max_tokens" if limit and len(words) > limit else "end")


class ScriptedEngine:
    default_model = "scripted"
    capabilities = Capabilities(frozenset(Feature))

    def __init__(self, pause=0.0, keep_calls=True):
        self.calls = []
        self.manual = False
        self.pause = pause
        self._keep_calls = keep_calls

    def submit(self, request, emit):
        call = Call(request, emit)
        if self._keep_calls:
            self.calls.append(call)
        if self.pause:
            threading.Thread(target=call.echo, args=[self.pause], daemon=True).start()
        elif not self.manual:
            call.echo(0)
        return call.cancel

    def token_labels(self, model, ids):
        return [chr(id) for id in ids]

    def status(self):
        return Status("scripted")

    def configure(self, settings):
        pass

    def unload(self, name):
        return True

    def close(self):
        pass


def install(**options):
    runtime.shut_down()
    runtime.router.started_engine = ScriptedEngine(**options)
    return runtime.router.started_engine
