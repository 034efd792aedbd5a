import hashlib
import json
import re
import signal
import sqlite3
import time
import urllib.request
from unittest.mock import Mock

import jsonschema
import msgpack
import openapi_spec_validator
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fleetrpc.client import SessionCrashedError
from fleetrpc.tracker.web.routes import routes_of
from lab import TOKEN, WAIT_SECONDS, until

ODD = 'a"b\\c{d} <i>é'


def test_the_description_is_true_of_the_routes(lab):
    lab.start_worker()
    description = lab.api("openapi.json")
    openapi_spec_validator.validate(description)
    described = {(method.upper(), path) for path, methods in description["paths"].items() for method in methods}
    served = {(each.method, each.path) for each in routes_of(*[Mock()] * 8)}
    assert described == {each for each in served if re.match("/api/|/healthz|/metrics", each[1])}
    for schema in description["components"]["schemas"].values():
        schema["additionalProperties"] = False
    unchecked = {each for each in described if not re.search("/attempts/|/kept-outputs/", each[1])}  # for workers

    def check(method, template, body=None, query="", **parts):
        path = template if template[0] == "/" else f"/api/v1/{template}"
        response = lab.http(method, path.format(**parts) + query, body)
        assert response.status < 300, response.body
        content = description["paths"][path][method.lower()]["responses"]["2XX"]["content"]
        schema = content[response.headers.get_content_type()].get("schema", {})
        jsonschema.validate(response.json, {**schema, "components": description["components"]})
        unchecked.remove((method, path))
        return response.json

    spec = {"command": {"args": ["sh", "-c", "echo x | tee x; false"]}, "selector": {"key": "board"}}
    job = check("POST", "jobs", {"spec": spec | {"download": ["x"], "checkpoint": "x"}})["id"]
    lab.client.job(job).wait()
    check("POST", "jobs/{id}/retry", id=job)
    lab.client.job(job).wait()
    check("POST", "kept-outputs", {"leases": ["a"]})
    check("POST", "files", msgpack.packb({"contents": [b"y"]}))
    check("POST", "files/withdraw", {"digests": [hashlib.sha256(b"y").hexdigest()]})
    session = lab.request()
    lab.client.submit("board", ["true"])
    check("POST", "files/missing", {"sizes": {"0" * 64: 1}, "archive_size": 1})
    check("PUT", "files/{digest}", b"x", digest=hashlib.sha256(b"x").hexdigest())
    check("POST", "tokens", {"name": "t"})
    check("PATCH", "tokens/{name}", {"keys": ["k"]}, name="t")
    check("POST", "workers/{name}/drain", {"reason": "why", "deadline": 600}, name="w1")
    for path in [
        "/healthz",
        "/metrics",
        "openapi.json",
        "whoami",
        "summary",
        "events",
        "usage",
        "worker-states",
        "requests",
        "workers",
        "leases",
        "jobs",
        "job-counts",
        "tokens",
    ]:
        check("GET", path)
    check("POST", "jobs/cancel", query="?user=nobody")
    for method, path in (
        ("GET", ""),
        ("GET", "/logs"),
        ("GET", "/log.txt"),
        ("GET", "/outputs"),
        ("GET", "/checkpoint"),
        ("POST", "/cancel"),
        ("DELETE", ""),
    ):
        check(method, "jobs/{id}" + path, id=job)
    check("GET", "workers/{name}", name="w1")
    check("POST", "workers/{name}/resume", name="w1")
    check("POST", "leases/{id}/hold", {"seconds": 600}, id=session.lease_id)
    check("POST", "leases/{id}/extend", {"seconds": 600}, id=session.lease_id)
    check("POST", "leases/{id}/share", {"user": "t"}, id=session.lease_id)
    check("POST", "leases/{id}/attach", id=session.lease_id)
    check("GET", "leases/{id}", id=session.lease_id)
    check("POST", "leases/{id}/release", id=session.lease_id)
    check("POST", "leases/{id}/revoke", id=lab.request().lease_id)
    check("POST", "token-effects", {"name": "t", "limits": {"keys": ["k"]}})
    check("DELETE", "tokens/{name}", name="t")
    lab.token("u")
    check("PATCH", "tokens", {}, query="?name=u")
    check("DELETE", "tokens", query="?name=u")
    lab.start_worker("gone").stop()
    lab.await_state("gone", "offline")
    check("DELETE", "workers/{name}", name="gone")
    assert unchecked == set()


def test_filters_pages_and_mistakes(lab):
    lab.start_workers(2, "--label", "ram=8g")
    lab.start_worker("odd", key="other")
    lab.closing.enter_context(lab.connect(user="holder").request(name="w2"))

    def names(query):
        return [each["name"] for each in lab.api(f"workers?{query}")["items"]]

    assert [names(each) for each in ("key=board", "label=ram=8g&state=free", "user=holder", "search=D")] == [
        ["w1", "w2"],
        ["w1"],
        ["w2"],
        ["odd"],
    ]
    assert (names("offset=1&limit=1"), lab.api("workers?limit=1")["total"]) == (["w1"], 3)
    assert {"load", "memory_used", "disk_total"} <= until(lambda: lab.worker()["telemetry"]).keys()
    for query in (
        "workers?limit=x",
        "workers?stat=free",
        "nothing",
        "workers?limit=9999",
        "workers?state=sad",
        "leases?since=nan",
        "usage?buckets=0",
        "usage?key=a&key=b",
        "usage?by=worker",
    ):
        assert lab.http("GET", f"/api/v1/{query}").json["message"]
    assert (lab.http("GET", "/api/v1/workers/absent").status, lab.api("leases?user=x'%20OR%201--")["total"]) == (404, 0)
    table = lab.run("status", "--key", "board", "--state", "busy").out
    assert ("w2" in table, "w1" in table, "other" in table) == (True, False, False)
    lab.fleetrpc("status", "--watch", "--json", "--user", "holder").says('"name": "w2"')


@pytest.mark.slow
def test_history_outlasts_the_tracker_and_ends_with_retention(lab):
    lab.start_worker()
    with pytest.raises(SessionCrashedError), lab.client.request("board") as session:
        session.get_function("abort")()
    held = lab.request()
    assert [each["outcome"] for each in lab.client.leases()] == [None, "crashed"]
    lab.restart_tracker()
    lab.await_state("w1", "busy")
    (current,) = lab.api("leases?state=current")["items"]
    assert (current["id"], current["waited"] is not None) == (held.lease_id, True)
    assert "SIGABRT" in lab.run("status", "--history").out
    lab.tracker.stop(signal.SIGTERM)
    lab.start_tracker("--retention", 2, port=lab.tracker.port)
    lab.await_state("w1", "busy")
    until(lambda: [each["id"] for each in lab.client.leases()] == [held.lease_id])


def test_usage_spreads_each_lease_over_its_buckets(lab):
    lab.start_tracker()
    start = int(time.time()) - 1000
    with sqlite3.connect(lab.folder / "state" / "tracker.db") as database:
        for number, (began, ended, waited) in enumerate([(-50, 5, 9), (2, 4, 1), (5, 28, 3), (35, 90, 7), (-9, -1, 9)]):
            row = number, start + began, waited, start + ended
            database.execute(
                f"INSERT INTO leases VALUES (?, 'w', 'k', 'u', ?, ?, ?, 'released', ''{', NULL' * 7})", row
            )
    database.close()
    series = lab.api(f"usage?since={start}&until={start + 40}&buckets=4")["keys"]["k"]
    assert series["busy"] == pytest.approx([1.2, 1, 0.8, 0.5])
    assert (series["leases"], series["mean_wait"], series["max_wait"]) == ([2, 0, 0, 1], [2, 0, 0, 7], [3, 0, 0, 7])


def test_events_and_metrics(lab):
    lab.start_worker(key=ODD)
    request = urllib.request.Request(
        f"http://{lab.address}/api/v1/events", headers={"Authorization": f"Bearer {TOKEN}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=WAIT_SECONDS) as stream:
        job, events = lab.client.submit(ODD, ["true"]), []
        while ("job", "succeeded") not in events:
            kind, data, _ = (stream.readline().decode().partition(": ")[2] for _ in range(3))
            events.append((kind.strip(), json.loads(data).get("state") or json.loads(data).get("outcome")))
    assert {("request", None), ("lease", None), ("worker", "busy"), ("job", "running"), ("tick", None)} <= set(events)
    lab.await_state("w1", "free")
    text = lab.http("GET", "/metrics").body.decode()
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    ones = [("workers", "free"), ("leases_ended_total", "exited"), ("wait_seconds_count",), ("hold_seconds_count",)]
    assert [samples[(f"fleetrpc_{name}", ODD, *rest)] for name, *rest in ones] == [1] * 4
    assert (samples["fleetrpc_queue_length", ODD], samples["fleetrpc_event_loop_lag_seconds_count",] > 0) == (0, True)
    assert (job.id in text, "w1" in text) == (False, False)


def test_repeated_and_mistaken_filters(shared_lab):
    def total(query):
        return shared_lab.api(f"workers?{query}")["total"]

    assert [total("key=other&key=board"), total("label=name=w1"), total("label=key=x&label=key=board")] == [1, 1, 0]
    assert shared_lab.http("GET", "/api/v1/jobs?state=done").status == 400
    assert shared_lab.http("POST", "/api/v1/workers/w1/drain", {"deadline": -1}).status == 400


SPEC = {"command": {"args": ["true"]}, "selector": {"key": "board"}}


@pytest.mark.parametrize(
    ("path", "body", "hint"),
    [
        ("jobs", {"spec": {**SPEC, "downloads": ["out"]}}, "'spec.downloads' is not a field; did you mean 'download'"),
        ("jobs", {"spec": {**SPEC, "command": {"args": ["true"], "timout": 1}}}, "did you mean 'timeout'"),
        ("jobs", {"spec": SPEC, "priority": 5}, "the fields there are spec, id, user"),
        ("workers/w1/drain", {"dealine": 5}, "did you mean 'deadline'"),
        ("leases/any/revoke", {"deadline": 5}, "the fields there are reason"),
        ("tokens", {"name": "ci", "rol": "viewer"}, "did you mean 'role'"),
    ],
)
def test_an_unknown_field_is_refused(shared_lab, path, body, hint):
    answer = shared_lab.http("POST", f"/api/v1/{path}", body)
    assert answer.status == 400
    assert hint in answer.json["message"]


def test_a_workers_route_passes_over_an_unknown_field(shared_lab):
    answer = shared_lab.http("POST", "/api/v1/attempts/any/result", {"outcome": "exited", "newer": 1})
    assert "no job is running" in answer.json["message"]


def test_a_probe_may_use_head(shared_lab):
    assert shared_lab.http("HEAD", "/healthz", token=None).status == 200


def test_the_scheme_may_be_in_lower_case(shared_lab):
    assert shared_lab.http("GET", "/api/v1/whoami", headers={"Authorization": f"bearer {TOKEN}"}).status == 200


def test_a_proxys_basic_header_does_not_hide_the_cookie(shared_lab):
    cookie = shared_lab.http("POST", "/sign-in").headers["Set-Cookie"].partition(";")[0]
    headers = {"Authorization": "Basic dXNlcjpwYXNz", "Cookie": cookie}
    assert shared_lab.http("GET", "/api/v1/whoami", headers=headers).status == 200


def test_an_offset_inside_a_logs_entry_is_refused(shared_lab):
    job = shared_lab.client.submit("board", ["echo", "text"])
    job.wait()
    answer = shared_lab.http("GET", f"/api/v1/jobs/{job.id}/logs?offset=5")
    assert answer.status == 400
    assert "inside an entry" in answer.json["message"]


def test_the_description_has_the_form_that_submits_a_job(shared_lab):
    bodies = shared_lab.api("openapi.json")["paths"]["/api/v1/jobs"]["post"]["requestBody"]["content"]
    assert list(bodies["multipart/form-data"]["schema"]["properties"]) == ["job", "inputs", "manifest", "segments"]


@pytest.mark.slow
def test_a_name_with_slashes_passes_through_nginx(lab):
    lab.start_worker(name := "rack//1/../a%2F?")
    lab.connect(lab.behind_nginx()).drain(name)
    assert lab.worker(name)["state"] == "drained"
