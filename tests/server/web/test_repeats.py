"""A repeated parameter, key or column name never loses a value."""

import json

import pytest
from serving import served
from store_tools import command


@pytest.fixture(scope="module")
def client(planted):
    with served(planted) as client:
        yield client


@pytest.mark.slow
def test_every_parameter_joins_or_refuses_a_repeat(client):
    single = [
        (method, path.format(id="none"), parameter["name"])
        for path, methods in client.ok("/openapi.json").json()["paths"].items()
        for method, route in methods.items()
        for parameter in route.get("parameters", ())
        if parameter["in"] == "query"
        and '"array"' not in json.dumps(parameter["schema"])
        and parameter["name"] != "layers"
        and (path, parameter["name"]) != ("/project", "layer")
    ]
    assert {("get", "/sql", "q"), ("post", "/jobs", "wait"), ("get", "/sweep", "seed")} <= set(single)
    body = {"operation": "auc", "query": {}}
    for method, path, name in single:
        response = client.request(
            method, path, params={name: [1, 2]}, json=body if method == "post" else None
        )
        assert response.status_code == 422
        assert f"{name}: it is given 2 times" in response.json()["detail"]
    assert client.ok("/examples", layers=["0-1", "3"]).json()["layers"] == [0, 1, 3]
    assert client.ok("/project", slice="facts", layer=["1", "3"]).json()["query"]["layer"] == [1, 3]


def test_a_body_may_not_repeat_a_key(client):
    body = '{"operation": "auc", "query": {"train": "facts", "layer": 1, "layer": 2}}'
    response = client.post("/jobs", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, response.json()["detail"][:26]) == (422, "layer: it is given 2 times")


@pytest.mark.parametrize(
    ("query", "row"),
    [
        ("SELECT 1 a, 2 a_2, 3 a", {"a": 1, "a_2": 2, "a_2_2": 3}),
        ("SELECT 1 a, 2 a, 3 a_1", {"a": 1, "a_1_1": 2, "a_1": 3}),
        ("SELECT 1 a, 2 A, 3 a", {"a": 1, "A": 2, "a_2": 3}),
    ],
)
@pytest.mark.slow
def test_sql_keeps_every_column_under_the_same_name_everywhere(client, planted, query, row):
    answer = client.ok("/sql", q=query).json()
    assert (answer["columns"], answer["rows"]) == (list(row), [row])
    for store in (planted.location, client.url):
        assert json.loads(command("featurestore", "sql", query, "--json", "--store", store).stdout) == [row]
        assert command("featurestore", "sql", query, "--store", store).stdout.split()[3:] == ["1", "2", "3"]
