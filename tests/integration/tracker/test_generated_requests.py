"""Schemathesis makes requests from the OpenAPI document, valid and not. None may make the tracker fail."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from lab import TOKEN, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EXAMPLES = os.environ.get("EXAMPLES", "25")
CHECKS = "not_a_server_error,response_schema_conformance"
LISTS = "summary", "workers", "worker-states", "leases", "jobs", "tokens", "usage?by=user", "requests", "job-counts"
HOOKS = """
import schemathesis
for kind in "msgpack", "jsonl", "x-tar":
    schemathesis.serializer.alias(f"application/{kind}", "application/octet-stream")
"""
ENDLESS = "/events$"
ENDING = "/(cancel|release|revoke|result)$"  # after which the other routes would find nothing


def send_generated_requests(lab, parameters_by_path, *flags):
    """`parameters_by_path` fixes some parameters of the routes that a pattern finds."""
    config = '[parameters]\n"query.wait" = 0\n'
    for pattern, parameters in parameters_by_path.items():
        fixed = ", ".join(f'"path.{name}" = "{value}"' for name, value in parameters.items())
        config += f'[[operations]]\ninclude-path-regex = "{pattern}"\nparameters = {{ "query.wait" = 0, {fixed} }}\n'
    (lab.folder / "schemathesis.toml").write_text(config)
    (lab.folder / "hooks.py").write_text(HOOKS)
    url = f"http://{lab.address}"
    run = lab.spawn(
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{url}/api/v1/openapi.json", "--url", url),
        *("--header", f"Authorization: Bearer {TOKEN}", "--checks", CHECKS),
        *("--phases", "coverage,fuzzing", "--max-examples", EXAMPLES, "--suppress-health-check", "all", *flags),
        env={"NO_PROXY": "*", "SCHEMATHESIS_HOOKS": "hooks.py"},
    )
    assert run.wait() == 0, run.out + run.err + lab.tracker.err


def check_that_it_starts_again(lab):
    lab.tracker.stop(signal.SIGTERM)
    lab.restart_tracker()
    for name in LISTS:
        json.dumps(lab.api(name), allow_nan=False)


def test_requests_about_what_does_not_exist(lab):
    lab.start_tracker()
    send_generated_requests(lab, {}, "--exclude-path-regex", ENDLESS)
    check_that_it_starts_again(lab)


def test_requests_about_a_real_worker_lease_job_and_token(lab):
    lab.start_workers(2)
    lease = lab.acquire(3600)
    job = lab.client.submit("board", ["sleep", "3600"], checkpoint="ck")
    attempt = until(lambda: job.info()["attempts"])[0]["lease"]
    lab.start_worker("spare", key="other")
    lab.token("ann")
    real = {
        "/leases/": {"id": lease},
        "/jobs/[{]": {"id": job.id},
        "/attempts/": {"lease": attempt},
        "/workers/": {"name": "spare"},
        "/tokens/": {"name": "ann"},
    }
    send_generated_requests(lab, real, "--exclude-path-regex", f"{ENDLESS}|{ENDING}", "--exclude-method", "DELETE")
    assert lab.http("GET", f"/api/v1/jobs/{job.id}/logs").status == 200
    check_that_it_starts_again(lab)
