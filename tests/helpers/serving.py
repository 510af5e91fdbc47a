"""Real servers for tests, on free loopback ports."""

import os
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import httpx
import uvicorn
from support import program

from analyses.operations import OPERATIONS, Operation
from server.app import create_app
from server.limits import Limits

ENDLESS = "SELECT max(hash(a.range, b.range)) FROM range(10000000) a, range(10000000) b"


def until(condition, seconds=120):
    """Wait for something that must come. The deadline only stops a hang."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


class Client(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=120, trust_env=False, verify=False)
        self.url = url

    def ok(self, path, **params):
        response = self.get(path, params=params or None)
        assert response.status_code == 200, response.text
        return response

    def refused(self, status, path, **params):
        """The message of an answer that must have this status."""
        response = self.get(path, params=params or None)
        assert response.status_code == status, response.text
        return response.json()["detail"]

    def start(self, operation, **query):
        return self.post("/jobs", json={"operation": operation, "query": query})

    def finish(self, job):
        return self.ok(f"/jobs/{job['id']}", wait=60).json()


@contextmanager
def served(store, token=None, with_model=False, port=0, stop_on_flag=False, **limits):
    """A server in this process, and a client of it."""
    options = {"token": token, "with_model": with_model, "stop_on_flag": stop_on_flag}
    app = create_app(store.location, **options, limits=replace(Limits(), **limits))
    server = uvicorn.Server(
        uvicorn.Config(
            app, log_config=None, http="h11", h11_max_incomplete_event_size=10**6, timeout_graceful_shutdown=1
        )
    )
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            with Client(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_command(*arguments, env=None, cwd=None):
    """`featurestore serve` in its own process. Yields a client, and the process."""
    command = [program("featurestore"), "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env={**os.environ, **(env or {})}, cwd=cwd
    ) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving at (\S+)", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            with Client(found[1]) as client:
                yield client, process
        finally:
            process.terminate()
            said = process.communicate(timeout=60)[1]
        assert "Traceback" not in said, said


@dataclass
class Gate:
    """Holds an operation, after its first step, until it is opened. Then the real work runs."""

    opened: threading.Event = field(default_factory=threading.Event)
    entered: int = 0
    left: int = 0

    def hold(self, monkeypatch, name):
        gate, real = self, OPERATIONS[name]

        class Held(Operation):
            def run(self, snapshot, query, work):
                gate.entered += 1
                try:
                    work.expect(2)
                    work.advance()
                    while not gate.opened.wait(0.01):
                        work.advance(0)
                    work.advance()
                    return real.run(snapshot, query, work)
                finally:
                    gate.left += 1

        monkeypatch.setitem(OPERATIONS, name, Held(**vars(real)))
        return self
