"""What the store's and ingest's tests share: small datasets, commands run in this process, and a local S3."""

import io
import json
import logging
import os
import sys
import threading
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

NO_AWS_ACCOUNT = {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
}


def put(store, name="d", n=600, *, seed=0, model="toy", meta=None, **settings):
    """Add three layers of width 6 (three blocks, at 600 rows). Returns the states."""
    hidden = np.random.default_rng(seed).normal(size=(n, 3, 6)).astype("float32")
    columns = {"label": np.arange(n) % 2, "group_id": np.arange(n) // 2, **(meta or {})}
    store.add(name, hidden, columns, model=model, **settings)
    return hidden


def files(folder):
    """Every file below a folder, with its content."""
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def command(name, *arguments, ok=True):
    """Run `featurestore` or `ingest` in this process, which spares each call the imports."""
    main = import_module({"featurestore": "featurestore.cli.root", "ingest": "ingest.cli"}[name]).main
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        with redirect_stdout(out), redirect_stderr(err):
            main()
    code = ended.value.code
    stderr = err.getvalue() + (code if isinstance(code, str) else "")
    assert (not code) == ok, stderr
    return SimpleNamespace(stdout=out.getvalue(), stderr=stderr)


@contextmanager
def local_s3():
    """moto on the loopback, with the bucket `bucket`.

    It answers 503 while `state.failures` is positive, and 409 to a write whose path `state.conflicts` accepts.
    `state.signature` is the last request's. A search for a machine's role would also come here, and get a 404.
    """
    import httpx
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto, state, lock = (
        DomainDispatcherApplication(create_backend_app),
        SimpleNamespace(failures=0, conflicts=None, signature=None),
        threading.Lock(),
    )

    def application(environ, respond):
        with lock:  # S3's conditional writes are atomic, and moto's are only when taken in turn
            path, state.signature = environ["PATH_INFO"], environ.get("HTTP_AUTHORIZATION")
            if path.startswith("/latest/"):
                respond("404 Not Found", [])
                return [b""]
            if state.conflicts and environ["REQUEST_METHOD"] == "PUT" and state.conflicts(path):
                respond("409 Conflict", [])
                return [b"<Error><Code>ConditionalRequestConflict</Code></Error>"]
            if state.failures > 0:
                state.failures -= 1
                respond("503 Slow Down", [])
                return [b""]
            return moto(environ, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    state.endpoint = endpoint = f"http://127.0.0.1:{server.server_port}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in NO_AWS_ACCOUNT.items():
            patch.setenv(name, value)
        settings = {
            "ENDPOINT_URL": endpoint,
            "METADATA_ENDPOINT": endpoint,
            "ACCESS_KEY_ID": "a",
            "SECRET_ACCESS_KEY": "b",
            "REGION": "us-east-1",
        }
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        try:
            httpx.put(f"{endpoint}/bucket", trust_env=False).raise_for_status()
            yield state
        finally:
            server.shutdown()
