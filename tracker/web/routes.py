"""Every route, with the roles that may use it."""

from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from ...common.files.manifest import Manifest
from ...common.limits import MANIFEST_BYTES
from ...common.settings.credentials import ROLES
from ...common.wire import control
from ...common.wire.jobs import AttemptReport
from ..auth.access import USER_ROLES
from ..control.listener import ControlListener
from ..control.relay import Relay
from ..jobs.compat import Segments
from ..scheduling.admission import Limits
from .archives import TAR
from .events import EVENT_STREAM, Events
from .fleet_api import FleetApi
from .job_api import JobApi, Submission
from .lease_api import LeaseApi
from .metrics import Metrics
from .openapi import describe
from .route import API, Route
from .token_api import TokenApi

_ADMIN, _WORKER = ("admin",), ("admin", "worker")
_USER = USER_ROLES
_VIEWER = (*_USER, "viewer")
_DASHBOARD = Path(__file__).with_name("dashboard")


def routes_of(
    control_listener: ControlListener,
    relay: Relay,
    fleet: FleetApi,
    leases: LeaseApi,
    jobs: JobApi,
    tokens: TokenApi,
    events: Events,
    metrics: Metrics,
) -> list[Route]:
    async def openapi(_: web.Request) -> web.Response:
        return web.json_response(describe(routes))

    attempts, outputs = jobs.attempts, jobs.outputs_of_jobs
    # fmt: off
    routes = [
        Route("GET", control.WORKER_ROUTE, _WORKER, control_listener.worker),
        Route("GET", control.CLIENT_ROUTE, _USER, control_listener.client),
        Route("GET", control.DIAL_BACK_ROUTE + "/{id}", _WORKER, relay.worker),
        Route("GET", control.RELAY_ROUTE + "/{lease}", _USER, relay.client),

        Route("GET", "/", (), _file(_DASHBOARD / "index.html")),
        *(Route("GET", f"/dashboard/{file.name}", (), _file(file)) for file in _DASHBOARD.iterdir()),
        Route("POST", "/sign-in", _VIEWER, tokens.sign_in),
        Route("POST", "/sign-out", _VIEWER, tokens.sign_out),
        Route("GET", "/healthz", (), _healthy, "Whether the tracker runs", gives="text/plain"),
        Route("GET", "/metrics", _VIEWER, metrics.expose, "Metrics for Prometheus", gives="text/plain"),

        Route("GET", API + "/openapi.json", (), openapi, "This description", gives="application/json"),
        Route("GET", API + "/whoami", ROLES, tokens.whoami, "The token's name, role and limits"),
        Route("GET", API + "/summary", _VIEWER, fleet.summary,
              "Counts by key, and the first workers and requests", "limit"),
        Route("GET", API + "/events", _VIEWER, events.stream, "Changes as they happen", "type key", gives=EVENT_STREAM),
        Route("GET", API + "/usage", _VIEWER, fleet.usage,
              "Use and waiting over time for each key, and their totals",
              "since until buckets key by"),
        Route("GET", API + "/requests", _VIEWER, fleet.requests, "The queue, in order", "key user tag search"),

        Route("GET", API + "/workers", _VIEWER, fleet.workers, "Workers, by name", "key state label user search tag"),
        Route("GET", API + "/workers/{name}", _VIEWER, fleet.worker, "One worker"),
        Route("POST", API + "/workers/{name}/drain", _ADMIN, fleet.drain, "Give a worker no new leases"),
        Route("POST", API + "/workers/{name}/resume", _ADMIN, fleet.resume, "End a drain"),
        Route("DELETE", API + "/workers/{name}", _ADMIN, fleet.forget, "Forget an offline worker"),

        Route("GET", API + "/worker-states", _VIEWER, fleet.states,
              "Workers' changes of state, newest first", "worker key since"),
        Route("GET", API + "/leases", _VIEWER, leases.page,
              "Current and past leases, newest first",
              "state key worker user outcome tag search since until"),
        Route("GET", API + "/leases/{id}", _VIEWER, leases.show, "One lease, current or past"),
        Route("POST", API + "/leases/{id}/revoke", _USER, leases.revoke, "End a lease; users can end their own"),
        Route("POST", API + "/leases/{id}/hold", _USER, leases.hold, "Make one's running lease outlive its client"),
        Route("POST", API + "/leases/{id}/attach", _USER, leases.attach,
              "Get a ticket with which to attach once to a held lease or a job"),
        Route("POST", API + "/leases/{id}/extend", _USER, leases.extend, "Add time to one's held lease"),
        Route("POST", API + "/leases/{id}/share", _USER, leases.share, "Let another user attach to one's held lease"),
        Route("POST", API + "/leases/{id}/release", _USER, leases.release, "Give one's held lease back"),

        Route("GET", API + "/jobs", _VIEWER, jobs.page, "Jobs, newest first", "key user state tag id search"),
        Route("GET", API + "/job-counts", _VIEWER, jobs.counts,
              "How many jobs are in each state", "key user tag search"),
        Route("POST", API + "/jobs/cancel", _USER, jobs.cancel_all,
              "Cancel every job that matches, and is among `ids` if given; users their own",
              "key user state tag search"),
        Route("POST", API + "/jobs", _USER, jobs.submit,
              "Submit a job; with files, as a form of `job` (this JSON) and `inputs` (a tar archive) "
              "or `manifest` (of files that were sent before)", takes=Submission, status=201,
              form={"job": Submission, "inputs": TAR, "manifest": Manifest, "segments": Segments}),
        Route("POST", API + "/files/missing", _USER, jobs.files.missing,
              "Which files of a job the caller has yet to send", most_bytes=MANIFEST_BYTES),
        Route("PUT", API + "/files/{digest}", _USER, jobs.files.take_one,
              "Send a file for a job, under its SHA-256", takes="application/octet-stream"),
        Route("POST", API + "/files", _USER, jobs.files.take_many,
              "Send small files for a job, as a map whose `contents` lists their bytes",
              takes="application/msgpack"),
        Route("POST", API + "/files/withdraw", _USER, jobs.files.withdraw,
              "Delete files that one has sent, and that no job uses", most_bytes=MANIFEST_BYTES),
        Route("GET", API + "/jobs/{id}", _VIEWER, jobs.show, "One job", "wait"),
        Route("GET", API + "/jobs/{id}/logs", _VIEWER, jobs.logs,
              "What an attempt printed", "attempt offset before last wait"),
        Route("GET", API + "/jobs/{id}/log.txt", _VIEWER, jobs.log_file,
              "All that an attempt has printed so far", "attempt", gives="text/plain"),
        Route("GET", API + "/jobs/{id}/outputs", _USER, jobs.outputs,
              "A job's outputs; users get their own", "part", gives=TAR),
        Route("POST", API + "/jobs/{id}/cancel", _USER, jobs.cancel, "Cancel a job; users their own"),
        Route("POST", API + "/jobs/{id}/retry", _USER, jobs.retry,
              "Run a failed or cancelled job again, from its checkpoint"),
        Route("GET", API + "/jobs/{id}/checkpoint", _USER, jobs.checkpoint, "A job's latest checkpoint", gives=TAR),
        Route("DELETE", API + "/jobs/{id}", _USER, jobs.delete, "Delete a finished job and its files; users their own"),

        Route("GET", API + "/attempts/{lease}/inputs", _WORKER, attempts.send_inputs,
              "Fetch a job's inputs", gives=TAR),
        Route("GET", API + "/attempts/{lease}/manifest", _WORKER, attempts.send_manifest,
              "List a job's inputs", gives=Manifest),
        Route("POST", API + "/attempts/{lease}/files", _WORKER, attempts.send_files,
              "Fetch some of those files, one after another", gives="application/octet-stream",
              most_bytes=MANIFEST_BYTES),
        Route("GET", API + "/attempts/{lease}/after/{id}", _WORKER, attempts.send_earlier_outputs,
              "Fetch the outputs of a job that this one follows", gives=TAR),
        Route("GET", API + "/attempts/{lease}/checkpoint", _WORKER, attempts.send_checkpoint,
              "Fetch a job's checkpoint", gives=TAR),
        Route("POST", API + "/attempts/{lease}/checkpoint/files/missing", _WORKER, attempts.checkpoint_files.missing,
              "Which files of a checkpoint must be sent", most_bytes=MANIFEST_BYTES),
        Route("PUT", API + "/attempts/{lease}/checkpoint/files/{digest}", _WORKER, attempts.checkpoint_files.take_one,
              "Send a file of a checkpoint", takes="application/octet-stream"),
        Route("POST", API + "/attempts/{lease}/checkpoint/files", _WORKER, attempts.checkpoint_files.take_many,
              "Send small files of a checkpoint", takes="application/msgpack"),
        Route("PUT", API + "/attempts/{lease}/checkpoint", _WORKER, attempts.take_checkpoint,
              "Make files that were sent a job's checkpoint", "number", takes=Manifest),
        Route("PUT", API + "/attempts/{lease}/log", _WORKER, attempts.take_log,
              "Add to an attempt's log", "offset", takes="application/jsonl"),
        Route("PUT", API + "/attempts/{lease}/outputs", _WORKER, attempts.take_outputs,
              "Deliver an attempt's outputs", takes=TAR),
        Route("POST", API + "/attempts/{lease}/result", _WORKER, attempts.take_result,
              "End an attempt", takes=AttemptReport),
        Route("POST", API + "/kept-outputs", _WORKER, outputs.say_which_are_wanted,
              "Of which attempts a worker must still keep outputs", most_bytes=MANIFEST_BYTES),
        Route("PUT", API + "/kept-outputs/{id}", _WORKER, outputs.take_kept,
              "Send kept outputs that were asked for; an empty body if they are gone", takes=TAR),

        Route("GET", API + "/tokens", _ADMIN, tokens.page, "Named tokens"),
        Route("POST", API + "/tokens", _ADMIN, tokens.create, "Make a token, which is shown only now", status=201),
        Route("PATCH", API + "/tokens/{name}", _ADMIN, tokens.update,
              "Change the limits that are given; null lifts one", takes=Limits),
        Route("PATCH", API + "/tokens", _ADMIN, tokens.update, "The same, with the name in the query", "name",
              takes=Limits),
        Route("DELETE", API + "/tokens/{name}", _ADMIN, tokens.revoke,
              "Revoke a token, and end its connections, leases and jobs"),
        Route("DELETE", API + "/tokens", _ADMIN, tokens.revoke, "The same, with the name in the query", "name"),
        Route("POST", API + "/token-effects", _ADMIN, tokens.effects,
              "What a change of limits would end; without `limits`, what a revocation would"),
    ]
    # fmt: on
    return routes


async def _healthy(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


def _file(path: Path) -> Handler:
    async def send(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(path)

    return send
