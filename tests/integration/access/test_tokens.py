import dataclasses
import enum
import json
import re
import stat
import types
import typing
from unittest.mock import Mock

import psutil
import pytest

import raw
from fleetrpc.client import AuthError, LeaseRevokedError
from fleetrpc.common.wire.protocols import LEASE_PROTOCOL, TRACKER_PROTOCOL
from fleetrpc.tracker.web.routes import routes_of
from lab import TOKEN, free_port, until

ROLES = "admin", "user", "worker", "viewer"
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}

# The first pattern that matches a route says who may use it. Written apart from the table of routes, on purpose.
POLICY = [
    (r"GET /(dashboard/.*|healthz|api/v1/openapi.json|)", {None, *ROLES}),
    (r"GET /api/v1/whoami", set(ROLES)),
    (r".* /(ws/worker|ws/dial-back/.*|api/v1/attempts/.*|api/v1/kept-outputs.*)", {"admin", "worker"}),
    (r".* /api/v1/token.*|(POST|DELETE) /api/v1/workers/.*", {"admin"}),
    (
        r"GET /ws/.*|(POST|PUT|DELETE) /api/v1/(jobs|leases|files).*|GET /api/v1/jobs/.*/(outputs|checkpoint)",
        {"admin", "user"},
    ),
    (r"GET .*|POST /sign-(in|out)", {"admin", "user", "viewer"}),
]


@pytest.fixture(scope="module")
def tokens(shared_lab):
    return {None: None} | {role: shared_lab.token(f"some-{role}", role) for role in ROLES}


def test_every_route_with_every_role(shared_lab, tokens):
    for route in routes_of(*[Mock()] * 8):
        path = re.sub(r"{\w+}", "absent", route.path)
        allowed = next(roles for pattern, roles in POLICY if re.fullmatch(pattern, f"{route.method} {path}"))
        for role, token in tokens.items():
            status = shared_lab.http(route.method, path, token=token, headers=UPGRADE if "/ws/" in path else {}).status
            assert (status in (401, 403), status < 500) == (role not in allowed, True), (route.method, path, role)


def example(kind, text):
    """A valid value of a message's type, with `text` for every string."""
    if dataclasses.is_dataclass(kind):
        return {name: example(hint, text) for name, hint in typing.get_type_hints(kind).items()}
    if isinstance(kind, enum.EnumMeta):
        return text
    origin = typing.get_origin(kind)
    if origin is types.UnionType:
        return None
    return {str: text, int: 1, float: 1.0, bool: True, bytes: b"x", list: [], dict: {}}[origin or kind]


async def test_every_message_on_each_socket_gives_no_other_power(shared_lab, tokens):
    with shared_lab.client.request("board") as session:
        lease, profile = session.lease_id, {"name": "intruder", "key": "other"}
        kinds = TRACKER_PROTOCOL.classes | LEASE_PROTOCOL.classes
        messages = {op: example(kind, lease) for op, kind in kinds.items() if op != "request"}
        assert {"revoke", "runjob", "release", "state"} < messages.keys()
        messages["state"]["state"] = "busy"
        for to_worker, role in ("client", "user"), ("worker", "worker"):
            hello = {"user": "boss", "profile": profile, "state": {"state": "preparing"}}
            async with raw.control(shared_lab, to_worker, tokens[role], **hello) as link:
                for op, fields in messages.items():
                    await link.send(op, **fields)
                await link.send("request", id="1", selectors=[{"key": "board"}])
                if to_worker == "client":
                    await link.receive("queued")
                    assert [each["name"] for each in shared_lab.client.workers()] == ["w1"]
                else:
                    await link.send("state", state="cooling")
                    shared_lab.await_state("intruder", "cooling")
                waiting = [each["user"] for each in shared_lab.client.summary()["requests"]]
                assert waiting == (["some-user"] if to_worker == "client" else [])
        assert (session.listdir(), shared_lab.api("workers/w1")["lease"]["id"]) == ([], lease)
        shared_lab.client.revoke(lease)
        until(lambda: shared_lab.worker()["state"] == "free")


@pytest.mark.filterwarnings("ignore:user=")
def test_users_end_only_their_own_and_viewers_only_look(lab):
    lab.start_worker()
    one, other = (lab.connect(token=lab.token(name), user="boss") for name in ("one", "other"))
    session, job = one.request("board"), one.submit("board", ["true"])
    assert (lab.worker()["lease"]["user"], job.info()["user"]) == ("one", "one")
    theirs = other.job(job.id)
    for forbidden in lambda: other.revoke(session.lease_id), theirs.cancel, theirs.fetch, theirs.delete:
        with pytest.raises(AuthError, match="is one's"):
            forbidden()
    assert lab.http("GET", f"/ws/relay/{session.lease_id}", token=lab.token("third"), headers=UPGRADE).status == 403
    viewer = lab.connect(token=lab.token("screen", "viewer"))
    assert viewer.summary()["keys"]["board"]["busy"] == 1
    with pytest.raises(AuthError, match="role viewer"):
        viewer.request("board")
    with pytest.raises(AuthError, match="role worker"):
        lab.connect(token=lab.token("device", "worker"))
    namesakes = lab.connect(user="screen").submit("board", ["true"])
    lab.http("DELETE", "/api/v1/tokens/screen")
    assert (namesakes.info()["state"], job.cancel()["state"]) == ("queued", "cancelled")
    one.revoke(session.lease_id)
    session.close()


def test_revoking_ends_what_is_open_and_lasts(lab, threads):
    lab.start_tracker()
    token = lab.run("token", "create", "leaver").out.strip()
    lab.start_worker(env={"FLEETRPC_TOKEN": lab.token("device", "worker")})
    leaver = lab.connect(token=token)
    session, job = leaver.request("board"), leaver.submit("absent", ["true"])
    waiting = threads.submit(leaver.request, "absent")
    lab.await_pending(2, "absent")
    assert lab.run("token", "revoke", "leaver").returncode == 0
    assert (type(waiting.exception()), lab.client.job(job.id).info()["state"]) == (AuthError, "cancelled")
    with pytest.raises(LeaseRevokedError, match="revoked the token leaver"), session:
        session.get_function("sleep")(600)
    lab.restart_tracker()
    assert [each["name"] for each in json.loads(lab.run("token", "list", "--json").out)] == ["device"]
    lab.await_state("w1", "free")
    lab.run("token", "revoke", "device")
    lab.await_state("w1", "offline")


def test_a_named_token_cannot_become_the_trackers_own(lab):
    lab.start_tracker()
    mistaken = {"FLEETRPC_TOKEN": lab.token("screen", "viewer")}
    lab.tracker.stop()
    assert "the token 'screen'" in lab.run("tracker", "--port", 0, "--state-dir", "state", env=mistaken).err


async def test_no_secret_shows_anywhere(lab):
    lab.start_tracker()
    token = lab.token("device", "worker")
    worker = lab.start_worker(env={"FLEETRPC_TOKEN": token})
    async with raw.control(lab, "client") as link:
        await link.send("request", id="1", selectors=[{"key": "board"}])
        ticket = (await link.receive("grant"))["offers"][0]["ticket"]
        seen = [json.dumps(lab.api(path)) for path in ("summary", "workers", "leases", "tokens")]
    seen.append(lab.request().run(["env"], text=True).stdout)
    seen += [" ".join(each.cmdline()) for each in psutil.Process().children(recursive=True)]
    seen += [path.read_bytes().decode("latin-1") for path in (lab.folder / "state").glob("tracker.db*")]
    seen += [lab.http("GET", "/metrics").body.decode(), worker.err, lab.tracker.err]
    assert [secret for secret in (TOKEN, token, ticket) if secret in "".join(seen)] == []


def test_login_checks_saves_and_keeps_the_token_for_its_tracker(shared_lab, tokens, tmp_path):
    bare = {"FLEETRPC_TOKEN": "", "FLEETRPC_TRACKER": "", "XDG_CONFIG_HOME": str(tmp_path)}
    saved = tmp_path / "fleetrpc" / "login.json"
    for token, code in ("wrong", 202), (tokens["user"], 0):
        (tmp_path / "typed").write_text(f"{token}\n")
        with (tmp_path / "typed").open() as stdin:
            assert shared_lab.run("login", shared_lab.address, env=bare, stdin=stdin).returncode == code
        assert saved.exists() == (not code)
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert shared_lab.run("call", "--key", "board", "scale", "2", env=bare).out == "4\n"
    assert "no token" in shared_lab.run("status", "--tracker", f"127.0.0.1:{free_port()}", env=bare).err


def test_the_doctor_goes_step_by_step(shared_lab):
    well = shared_lab.run("doctor", "--key", "board")
    steps = ["settings", "name", "port", "http", "token", "versions", "lease", "path", "python", "round", "throughput"]
    assert (well.returncode, [line.split()[1] for line in well.out.splitlines()]) == (0, steps)
    assert "direct, to 127.0.0.1" in well.out
    for flags, env, last_line in [
        (["--tracker", f"127.0.0.1:{free_port()}"], {}, r"failed +port .*refused.*--host"),
        ([], {"FLEETRPC_TOKEN": "wrong"}, r"failed +token .*fleetrpc login"),
        (["--key", "baord", "--wait-timeout", "0.1"], {}, r"failed +lease .*the keys that exist: board"),
    ]:
        ill = shared_lab.run("doctor", *flags, env=env)
        assert (ill.returncode > 200, bool(re.match(last_line, ill.out.splitlines()[-1]))) == (True, True), ill.out


def test_the_doctor_keeps_within_a_workers_disk_limit(lab):
    lab.start_worker("w1", "--max-session-disk", "600K")
    assert lab.run("doctor", "--key", "board").returncode == 0


def test_a_user_name_that_a_named_token_overrules_is_warned_of(lab):
    lab.start_tracker()
    with pytest.warns(UserWarning, match="user='someone' is ignored.*'ci'"):
        lab.connect(token=lab.token("ci"), user="someone")
