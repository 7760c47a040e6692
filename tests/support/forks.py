import multiprocessing


def in_child(call, seconds=60):
    """What a call gives in a forked child, or the error that it raises."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        try:
            theirs.send(call())
        except Exception as error:
            theirs.send(error)

    child = context.Process(target=run)
    child.start()
    try:
        assert ours.poll(seconds), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()
