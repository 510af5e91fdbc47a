"""A `map` over one process or several, for the rivals."""

import multiprocessing


def mapper(processes, prepare=None, *arguments):
    """`prepare(*arguments)` has finished in every process when this returns."""
    if processes == 1:
        if prepare:
            prepare(*arguments)
        return lambda function, items: [function(item) for item in items]
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(processes + 1)
    pool = context.Pool(processes, _prepare, (ready, prepare, arguments))
    ready.wait(timeout=900)
    return lambda function, items: pool.map(function, items, chunksize=1)


def _prepare(ready, prepare, arguments):
    if prepare:
        prepare(*arguments)
    ready.wait()
