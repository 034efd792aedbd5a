"""Whatever the API accepts, the tracker still answers, and starts again afterwards."""

import json
import signal
from urllib.parse import quote

import pytest

from lab import until

TEXTS = {"a stray byte": "caf\udce9", "half an emoji": "\ud83d", "NUL": "a\0b", "quotes": "'\"\\u00", "empty": ""}
NUMBERS = {"huge": 1.7e308, "over 64 bits": 2**64, "over 63 bits": 2**63, "negative": -(2**63), "tiny": 5e-324}
LISTS = "summary", "workers", "worker-states", "leases", "jobs", "tokens", "usage", "requests", "job-counts"
JOB = {
    "id": "job",
    "user": "ann",
    "spec": {
        "command": {"args": ["true"], "env": {"A": "b"}, "timeout": 60, "cwd": "."},
        "selector": {"key": "board"},
        "download": ["out"],
        "priority": 1,
        "retries": 1,
        "threads": 1,
        "wait_timeout": 60,
        "tags": {"a": "b"},
    },
}


def with_one_replaced(body, odd):
    """Yields the body with `odd` in the place of each of its texts, or of each of its numbers."""
    if isinstance(body, dict):
        for name, value in body.items():
            yield from ({**body, name: each} for each in with_one_replaced(value, odd))
            if isinstance(odd, str):
                yield {odd if key == name else key: each for key, each in body.items()}
    elif isinstance(body, list):
        yield from ([each] for each in with_one_replaced(body[0], odd))
    elif isinstance(body, str) == isinstance(odd, str):
        yield odd


def send_everywhere(lab, odd):
    def send(method, path, body=None):
        response = lab.http(method, f"/api/v1/{path}", body)
        assert response.status < 500, (method, path, body, lab.tracker.err)

    lease = lab.acquire()
    limits = {"max_devices": 1, "max_priority": 1, "max_time": 60, "keys": ["board"]}
    lab.token("ann")
    for method, path, body in [
        ("POST", f"leases/{lease}/share", {"user": "bob"}),
        ("POST", f"leases/{lease}/attach", {"user": "bob"}),
        ("POST", f"leases/{lease}/extend", {"seconds": 1}),
        ("POST", "tokens", {"name": "bob", "role": "user", "limits": limits}),
        ("PATCH", "tokens/ann", limits),
        ("POST", "files/missing", {"sizes": {"0" * 64: 1}, "archive_size": 1}),
        ("POST", "jobs", JOB),
        ("POST", "workers/w1/drain", {"reason": "why", "deadline": 600}),
        ("POST", f"leases/{lease}/revoke", {"reason": "why"}),
        ("POST", f"leases/{lease}/release", {"user": "bob"}),
    ]:
        for number, changed in enumerate(with_one_replaced(body, odd)):
            send(method, path, {**changed, "id": f"job-{number}"} if changed.get("id") == "job" else changed)
    quoted = quote(str(odd), safe="", errors="surrogatepass")
    for path, operations in lab.api("openapi.json")["paths"].items():
        if "get" in operations and path.removeprefix("/api/v1/") in LISTS:
            for parameter in operations["get"]["parameters"]:
                send("GET", f"{path.removeprefix('/api/v1/')}?{parameter['name']}={quoted}")
    for kind in "workers", "leases", "jobs":
        send("GET", f"{kind}/{quoted}")


@pytest.mark.parametrize("odd", [*TEXTS.values(), *NUMBERS.values()], ids=[*TEXTS, *NUMBERS])
def test_the_tracker_answers_and_starts_again(lab, odd):
    lab.start_worker()
    send_everywhere(lab, odd)
    lab.tracker.stop(signal.SIGTERM)
    lab.restart_tracker()
    for name in LISTS:
        json.dumps(lab.api(name), allow_nan=False)
    assert lab.http("GET", "/metrics").status == 200


def test_a_reason_that_is_not_utf8_is_kept_and_shown(lab):
    lab.start_worker()
    assert lab.run("drain", "w1", "--reason", "caf\udce9").returncode == 0
    until(lambda: lab.api("worker-states")["items"][0]["drain"])
    lab.restart_tracker()
    assert lab.api("worker-states")["items"][0]["drain"] == "admin: caf\udce9"
    assert r"caf\udce9" in lab.run("status").out


FORM = {"Content-Type": "multipart/form-data; boundary=b"}


@pytest.mark.parametrize(
    "body",
    [
        b'--b\r\nContent-Disposition: form-data; name="\x06"\r\n\r\n{}\r\n--b--\r\n',
        b'--b\r\nContent-Disposition: form-data; name="job"\r\n\r\n{',
        b'--b\r\nContent-Disposition: form-data; name="_charset_"\r\n\r\n' + b"x" * 99 + b"\r\n--b--\r\n",
        b"--b\r\nContent-Type: multipart/mixed\r\n\r\n\r\n--b--\r\n",
    ],
)
def test_a_broken_form_is_refused(shared_lab, body):
    assert shared_lab.http("POST", "/api/v1/jobs", body, headers=FORM).json["error"] == "ProtocolError"
