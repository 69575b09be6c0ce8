"""Recording entries made with no model, whose prompt ids are the prompt's bytes."""

from datetime import date

from mlx_notebook.store.recording.file import RecordingFile

DAY = date(2031, 3, 4)
RULES = "".join(f"Rule {number}: a request of kind {number * 7} goes to desk {number % 5}.\n" for number in range(60))


def entry_for(question, system=RULES, answer="Yes"):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {
        "request": {"model": "m", "messages": messages, "options": {}},
        "text": answer,
        "thinking": "",
        "finish": "end",
        "spacing": [],
        "weights": {},
        "prompt_ids": list(f"{system}|{question}".encode(errors="replace")),
        "tokens": [[7, answer, -0.25, [[7, answer, -0.25], [9, "No", -1.5]]]],
    }


def write(path, entries):
    """Add the entries as a kernel does that then ends."""
    file = RecordingFile(path, DAY)
    for entry in entries:
        file.add(entry, file.day)
    file.sort()


def read(path):
    """The file's entries by their last message."""
    contents = RecordingFile(path, DAY).read()
    return by_question(map(contents.get, contents.entries))


def by_question(entries):
    return {entry["request"]["messages"][-1]["content"]: entry for entry in entries}
