"""The process that `grammar_trial` starts. It reads a JSON list of grammars, and writes a list of their errors.

Its argument is the folder that holds llguidance. It imports nothing of mlx_notebook, so that it starts quickly.
"""

import json
import resource
import sys
import threading

# The kernel's threads have at least 8 MB, so a grammar that compiles here cannot overflow theirs.
STACK_BYTES = 6 * 2**20
ORPHAN_CPU_SECONDS = 3  # This ends it if the kernel, which would have stopped it sooner, has died.


def report_errors() -> None:
    from llguidance import LLMatcher, LLTokenizer

    tokenizer, errors = LLTokenizer("byte"), []
    for grammar in json.loads(sys.stdin.buffer.read()):
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        # Some of the work is put off until the first token.
        matcher.compute_bitmask()
        errors.append(matcher.get_error().partition("<state>")[0])
    json.dump(errors, sys.stdout)


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (ORPHAN_CPU_SECONDS, ORPHAN_CPU_SECONDS))
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=report_errors)
    thread.start()
    thread.join()
