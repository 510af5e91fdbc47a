"""One contender in its own process: it sets up, then runs and times itself each time it is told to.

A contender is a function of its settings that returns `run`. `run(task)` returns a function that gives the results
as arrays, which is called after the clock has stopped.
"""

import importlib
import json
import os
import sys
import time

import numpy as np


def main() -> None:
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints is not an answer
    module, name = sys.argv[1].split(":")
    run = getattr(importlib.import_module(f"benchmarks.{module}"), name)(**json.loads(sys.argv[2]))
    print("ready", file=channel)
    for line in sys.stdin:
        order = json.loads(line)
        began = time.perf_counter()
        results = run(order["task"])
        seconds = time.perf_counter() - began
        np.savez(order["out"], **results())
        print(seconds, file=channel)


if __name__ == "__main__":
    main()
