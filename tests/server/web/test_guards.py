"""What a caller cannot do, and how the command starts. Every file and server here is the test's own."""

import os
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from serving import ENDLESS, serve_command, served, until
from support import add, shell

import featurestore
from featurestore.storage.objects import Folder
from server.cli import serve

# Every route and option that takes SQL.
DOORS = [
    ("/sql", "q", {}),
    ("/examples", "where", {}),
    ("/activations", "where", {}),
    *(
        ("/auc", option, {"layer": 2, "train": "final", "control": "facts", "metrics": True})
        for option in ("train_where", "test_where", "control_where", "group_by", "target")
    ),
]


@pytest.fixture(scope="module")
def client(planted):
    with served(
        planted, sql_memory_bytes=300_000_000, sql_json_bytes=500_000, sql_arrow_bytes=500_000
    ) as client:
        yield client


@pytest.mark.parametrize(
    "query",
    [
        "FROM read_text('{folder}/own.csv')",
        "FROM '{folder}/own.csv'",
        "FROM glob('{folder}/*')",
        "FROM query('FROM read_csv(''{folder}/own.csv'')')",
        "COPY examples TO '{folder}/out.csv'",
        "ATTACH '{folder}/out.duckdb'",
        "LOAD '{folder}/own.duckdb_extension'",
        "SET enable_external_access = true",
        "FROM enable_logging(storage = 'file', storage_path = '{folder}/log')",
        "DELETE FROM examples",
        "SELECT 1; DROP TABLE examples",
        "WITH d AS (DELETE FROM examples RETURNING *) SELECT count(*) FROM d",
    ],
)
def test_sql_only_reads_the_catalog(client, tmp_path, query):
    (tmp_path / "own.csv").write_text("private\n")
    for format in ("json", "arrow"):
        assert "private" not in client.refused(422, "/sql", q=query.format(folder=tmp_path), format=format)
    assert os.listdir(tmp_path) == ["own.csv"]
    assert client.ok("/sql", q="SELECT count(*) AS n FROM examples").json()["rows"] == [{"n": 750}]


def test_sql_shows_no_path(client):
    for query in (
        "SELECT path, options FROM duckdb_databases()",
        "SELECT value FROM duckdb_settings() WHERE name NOT IN ('duckdb_api', 'TimeZone')",
        "SELECT current_setting('allowed_paths'), current_setting('secret_directory')",
        "SELECT file FROM pragma_database_list",
        "FROM duckdb_external_file_cache()",
    ):
        assert "/" not in client.ok("/sql", q=query).text


@pytest.mark.parametrize(("path", "option", "rest"), DOORS)
def test_every_door_leads_to_the_sandbox(client, planted, path, option, rest):
    leak = "(SELECT error(coalesce(max(path), 'no path')) FROM duckdb_databases())"
    message = client.refused(422, path, **rest, **{option: leak})
    assert "failed. no path" in message
    if sys.platform == "linux":
        greedy = "(SELECT len(range(100000000 + count(*))) > 0 FROM datasets)"
        assert "memory limit of 300.0 MB" in client.refused(422, path, **rest, **{option: greedy})


@pytest.mark.slow
def test_sql_is_stopped_at_the_time_limit(planted):
    with served(planted, sql_seconds=1) as client:
        assert "time limit of 1 s" in client.refused(422, "/sql", q=ENDLESS)
        assert client.ok("/sql", q="SELECT 1 AS one").json()["rows"] == [{"one": 1}]


def test_a_cut_result_says_so(client):
    whole = client.ok("/sql", q="FROM range(10000)")
    assert (whole.json()["truncated"], "X-Truncated" in whole.headers) == (False, False)
    long = client.ok("/sql", q="FROM range(10000000000)").json()
    assert (long["truncated"], len(long["rows"])) == (True, 10_000)
    assert "limit of 10000 rows" in long["warnings"][0]
    for format in ("json", "arrow"):
        wide = client.ok("/sql", q="SELECT repeat('x', 1000) FROM range(5000)", format=format)
        rows = wide.json()["rows"] if format == "json" else pa.ipc.open_stream(wide.content).read_all()
        assert f"after {len(rows)} rows, at the server's limit of 500.0 kB" in wide.headers["X-Truncated"]
        assert 200_000 < len(wide.content) < 501_000


def test_any_value_becomes_valid_json(client):
    query = "SELECT 1 AS a, 2 AS a, 'nan'::DOUBLE AS b, ['-inf'::FLOAT] AS c, sum(2) AS d, '' AS e, NULL AS f"
    assert client.ok("/sql", q=query).json()["rows"] == [
        {"a": 1, "a_1": 2, "b": None, "c": [None], "d": 2, "e": "", "f": None}
    ]
    assert len(client.ok("/sql", q="FROM test_all_types()").json()["rows"]) == 3
    assert client.ok("/sql", q=query, format="text").json()["rows"] == [
        {"a": "1", "a_1": "2", "b": "nan", "c": "[-inf]", "d": "2", "e": "", "f": None}
    ]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("127.0.0.1", 200),
        ("[::1]:8000", 200),
        ("other.invalid", 400),
        ("localhost.other.invalid", 400),
        ("other.invalid@localhost", 400),
        ("[", 400),
    ],
)
def test_on_loopback_the_host_header_is_checked(client, host, status):
    assert {client.get(path, headers={"Host": host}).status_code for path in ("/", "/datasets")} == {status}


def test_another_sites_page_cannot_start_work(client):
    assert client.get("/datasets", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert client.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200


def test_large_requests_are_refused(client):
    assert "60000 bytes" in client.refused(414, "/sql", q="x" * 60_000)
    assert client.post("/jobs", content=b" " * 200_001).status_code == 413
    assert client.post("/jobs", content=iter([b"{}"])).status_code == 411


def test_every_route_with_data_needs_the_token(planted):
    with served(planted, token="sesame") as client:
        paths = client.ok("/openapi.json").json()["paths"]
        for path, method in [(name, verb) for name in paths.keys() - {"/health"} for verb in paths[name]]:
            assert paths[path][method]["security"]
            for header in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer é".encode()):
                assert client.request(method, path, headers={"Authorization": header}).status_code == 401
        assert client.get("/datasets", headers={"Authorization": "Bearer sesame"}).status_code == 200
        assert client.get("/static/%2e%2e/app.py").status_code == 404
        for public in ("/", "/health", "/docs", "/static/app.js"):
            client.ok(public)


def test_errors_do_not_show_where_the_store_is(tmp_path):
    store = featurestore.open(tmp_path / "hidden-away", create=True)
    with served(store) as client:
        assert client.ok("/datasets").json() == []
        assert "no datasets yet" in client.refused(404, "/auc?layer=0&train=final")
        shutil.rmtree(store.location)
        assert "There is no store at <server>." in client.refused(404, "/datasets")


def test_a_store_that_cannot_be_written_is_served(tmp_path, monkeypatch):
    """Permissions do not bind root, so the one way to a new file in the store fails as such a mount does."""
    store = featurestore.open(tmp_path, create=True)
    add(store, "mine", np.arange(40.0)[:, None], label=[0, 1] * 20, group_id=list(map(str, range(40))))
    (tmp_path / "catalog.duckdb").unlink()

    def read_only(_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(Folder, "scratch", read_only)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with served(store) as client:
        assert client.ok("/auc?layer=0&train=mine&train_where=row<30").json()["n_train"] == 30
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_another_address_needs_a_token_or_the_flag(planted, monkeypatch):
    started = []
    monkeypatch.setattr("uvicorn.Server.run", lambda server, _: started.append(server.config.app))
    monkeypatch.setattr("server.web.guards.is_loopback", lambda _: False)  # nothing is opened to the network
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    with pytest.raises(featurestore.InputError, match=r"Set FEATURESTORE_TOKEN.*--no-token"):
        serve(port=0, store=planted.location)
    serve(port=0, store=planted.location, no_token=True)
    monkeypatch.setenv("FEATURESTORE_TOKEN", "sesame")
    serve(port=0, store=planted.location)
    guards = [app.user_middleware[0].kwargs for app in started]
    assert [(guard["token"], guard["loopback"]) for guard in guards] == [(None, False), ("sesame", False)]
    with pytest.raises(featurestore.InputError, match="Drop one"):
        serve(port=0, store=planted.location, no_token=True)


@pytest.mark.slow
def test_the_command_explains_why_it_cannot_start(planted, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = shell(
            "featurestore", "serve", "--port", taken.getsockname()[1], "--store", planted.location, ok=False
        )
    assert "Choose another --host or --port" in done.stderr
    assert "There is no store" in shell("featurestore", "serve", "--port", 0, cwd=tmp_path, ok=False).stderr


@pytest.mark.slow
def test_the_command_serves_beside_a_users_own_modules(planted, tmp_path):
    for name in ("server", "ingest", "analyses", "duckdb"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    environment = {"FEATURESTORE": planted.location, "FEATURESTORE_TOKEN": "sesame"}
    with serve_command("--max-rows", 200, env=environment, cwd=tmp_path) as (client, process):
        client.headers["Authorization"] = "Bearer sesame"
        assert client.ok("/auc?layer=2&train=final&test_where=even").json()["n_test"] == 60
        assert "limit here is 200" in client.refused(422, "/auc?layer=2&train=intermediate")
        if sys.platform == "linux":
            assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()

        [child] = psutil.Process(process.pid).children()
        assert "sesame" not in child.environ().values()
        child.kill()
        # A process shows as a zombie before its other threads have gone, and only then has it ended.
        until(lambda: child.status() == psutil.STATUS_ZOMBIE and child.num_threads() <= 1)
        client.ok("/sql", q="SELECT 1")
        [child] = psutil.Process(process.pid).children()
    assert not child.is_running()
