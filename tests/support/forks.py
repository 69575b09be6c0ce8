"""Running a function in a forked child, without hanging if it does."""

import multiprocessing


def in_child(function, seconds=10):
    """What the function returns in a forked child, or the exception that it raises there."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run():
        try:
            writer.send(function())
        except BaseException as error:
            writer.send(error)

    child = context.Process(target=run)
    child.start()
    try:
        assert reader.poll(seconds), "The child hung."
        return reader.recv()
    finally:
        child.kill()
        child.join()
