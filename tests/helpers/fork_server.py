"""Real `ingest` processes that start at once, forked from one that has already imported torch.

A process can be told to signal itself some time after its nth file operation on a matching path.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path


class ForkServer:
    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def run(self, *jobs):
        """Run jobs side by side, and return each one's exit code and output.

        A job has `arguments` and `log`, and may have `kill` (pattern, n, delay, signal) and `file_bytes`.
        """
        print(json.dumps(jobs, default=str), file=self._process.stdin, flush=True)
        codes = json.loads(self._process.stdout.readline())
        return [(code, Path(job["log"]).read_text()) for code, job in zip(codes, jobs, strict=True)]

    def close(self):
        self._process.communicate(timeout=60)


def _arm(pattern, n, delay, number):
    seen = []

    def hook(event, arguments):
        if event in ("os.link", "os.rename") and pattern in str(arguments[1]):
            seen.append(event)
            if len(seen) == n and delay:
                threading.Timer(delay, os.kill, (os.getpid(), number)).start()
            elif len(seen) == n:
                os.kill(os.getpid(), number)

    sys.addaudithook(hook)


def _child(job, main):
    log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    signal.alarm(300)  # so that a hang fails the test
    if "kill" in job:
        _arm(*job["kill"])
    if "file_bytes" in job:
        resource.setrlimit(resource.RLIMIT_FSIZE, (job["file_bytes"],) * 2)
    sys.argv, code = ["ingest", *map(str, job["arguments"])], 1
    try:
        main()
    except SystemExit as ended:
        code = ended.code or 0
        if isinstance(code, str):
            print(code)
            code = 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stdout.flush()
        os._exit(code)


def _serve():
    import importlib

    from ingest.cli.root import main

    for module in (
        "ingest.pipeline",
        "ingest.workers.storing",
        "zarr",
        "duckdb",
        "pandas",
        "pyarrow.parquet",
        "pyarrow.dataset",
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.tokenization_auto",
    ):
        importlib.import_module(module)
    importlib.import_module("ingest.workers.jobs")._SAVED_EVERY_SECONDS = 0
    for line in sys.stdin:
        children = [os.fork() or _child(job, main) for job in json.loads(line)]
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]), flush=True)


if __name__ == "__main__":
    _serve()
