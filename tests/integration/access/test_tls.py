import asyncio
import contextlib
import datetime
import signal
import ssl
import subprocess

import pytest
import trustme

import raw
from fleetrpc.client import AuthError, SessionCrashedError, UnreachableError, aio, connect_tracker
from fleetrpc.client.leasing.claiming import claim
from fleetrpc.common.net.tls import trusting
from fleetrpc.common.wire.control import Offer
from fleetrpc.common.wire.lease import Start
from lab import TOKEN, Lab


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    flags = lab.make_certificate()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLEETRPC_TLS_CA", str(lab.ca))
        lab.start_tracker(*flags, heartbeat=5)
        lab.direct, lab.to_tracker, lab.to_worker = lab.start_forwarded_worker("direct")
        lab.start_worker("far", "--relay")
    yield lab
    lab.close()


@pytest.mark.parametrize("name", ["direct", "far"])
def test_sessions_work_and_nothing_crosses_in_the_clear(secure, name):
    secure.to_worker.heard = secure.to_tracker.heard = heard = []
    with secure.client.request(name=name, output=lambda *_: None) as session:
        assert session.relayed == (name == "far")
        session.upload(b"confidential" * 300_000, "file")
        assert session.download("file") == b"confidential" * 300_000
        with pytest.raises(SessionCrashedError, match="last words"):
            session.get_function("segfault")()
    secure.to_worker.heard = secure.to_tracker.heard = None
    assert (len(b"".join(heard)) > 7_000_000) == (name == "direct")
    assert not any(word in b"".join(heard) for word in (b"confidential", b"last words", b"ticket"))


@pytest.mark.parametrize("name", ["direct", "far"])
def test_a_session_can_be_restarted(secure, name):
    with secure.client.request(name=name) as session:
        before = session.get_function("pid")()
        session.restart()
        assert session.get_function("pid")() != before


@pytest.mark.parametrize("name", ["direct", "far"])
def test_several_attach_to_a_held_lease(secure, name):
    lease = secure.client.acquire(name=name, duration=600)
    with secure.client.attach(lease) as first, secure.client.attach(lease) as second:
        first.upload(b"kept", "file")
        with pytest.raises(SessionCrashedError):
            second.get_function("abort")()
        assert second.download("file") == b"kept"
    secure.client.release(lease)


def test_an_attachment_outlasts_the_workers_certificate(lab, monkeypatch):
    flags = lab.make_certificate()
    monkeypatch.setenv("FLEETRPC_TLS_CA", str(lab.ca))
    lab.start_tracker(*flags)
    lab.start_worker()
    lease = lab.acquire()
    before = lab.attach(lease)
    lab.restart_tracker()
    lab.attach(lease).upload(b"kept", "file")
    assert before.download("file") == b"kept"


@pytest.mark.parametrize("name", ["direct", "far"])
def test_a_commands_input_and_output_do_not_cross_in_the_clear(secure, name):
    secure.to_worker.heard = heard = []
    with secure.client.request(name=name) as session:
        assert session.run(["cat"], input=b"confidential" * 500_000).stdout == b"confidential" * 500_000
    secure.to_worker.heard = None
    assert b"confidential" not in b"".join(heard)


@pytest.mark.parametrize("name", ["direct", "far"])
def test_a_connection_that_breaks_harms_no_other(secure, name):
    """It needs OpenSSL 3.4 or later to fail, which `make matrix` has."""
    joined = secure.worker(name)["joined"]
    with secure.client.request(name=name) as session:
        for _ in range(4):
            with session.popen(["yes"], stdout=subprocess.PIPE) as endless:
                assert endless.stdout.readline() == b"y\n"
                endless.kill()
            assert session.popen(["echo", "next"], stdout=subprocess.PIPE).communicate()[0] == b"next\n"
    assert secure.worker(name)["joined"] == joined


@pytest.mark.parametrize(("days", "problem"), [(1, "not yet valid"), (-2, "expired")])
def test_a_certificate_that_is_out_of_date_names_this_hosts_date(lab, days, problem):
    start = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(days)
    flags = lab.make_certificate(not_before=start, not_after=start + datetime.timedelta(1))
    tracker = lab.fleetrpc("tracker", "--port", 0, "--state-dir", "state", *flags)
    with pytest.raises(AuthError, match=rf"{problem}, by this host's clock, which says \d{{4}}-\d\d-\d\d"):
        lab.connect(tracker.address, tls_ca=lab.ca)


async def test_requests_that_are_cancelled_at_any_moment_harm_no_later_one(secure):
    async with aio.connect_tracker(secure.address, token=TOKEN, tls_ca=secure.ca) as tracker:
        for milliseconds in range(60):
            with contextlib.suppress(asyncio.TimeoutError):
                await (await asyncio.wait_for(tracker.request(name="direct"), milliseconds / 2000)).close()
            async with tracker.request(name="direct") as session:
                assert await session.listdir() == []


def test_jobs_work(secure):
    assert secure.client.submit(None, ["cat", "a"], name="far", upload=[(b"", "a")]).wait()["state"] == "succeeded"


def test_plain_and_untrusted_connections_are_refused(secure, shared_lab):
    with pytest.raises(AuthError, match=f"only TLS; use https://{secure.address}"):
        secure.connect()
    with pytest.raises(AuthError, match=r"not trusted .*--tls-ca"):
        secure.connect(f"https://{secure.address}")
    with pytest.raises(AuthError, match="not valid for 'localhost'"):
        secure.connect(f"localhost:{secure.tracker.port}", tls_ca=secure.ca)
    with pytest.raises(UnreachableError, match="does not speak TLS"):
        connect_tracker(f"https://{shared_lab.address}", token=TOKEN)
    assert "the certificate is trusted" in secure.run("doctor", "--tls-ca", secure.ca).out
    assert "--tls-cert" in secure.run("tracker", "--port", 0, "--tls-cert", secure.ca).err


async def granted(secure, link):
    await link.send("request", id="1", selectors=[{"name": "direct"}])
    return (await link.receive("grant"))["offers"][0]


async def test_a_worker_refuses_a_plain_session_and_a_copied_preamble(secure):
    async with raw.control(secure, "client", ssl=ssl.create_default_context(cafile=secure.ca)) as link:
        ticket = (await granted(secure, link))["ticket"]
        with raw.dial(secure.direct.port) as sock:
            sock.sendall(raw.preamble("lease", ticket))
            assert "must use TLS" in raw.read_frame(sock)[1]["message"]
        with raw.dial(secure.direct.port) as sock:
            sock.sendall(raw.preamble("lease", ticket, features=["tls"]))
            assert raw.read_frame(sock)[1]["op"] == "proceed"
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            with context.wrap_socket(sock) as inside:
                inside.sendall(raw.frame({"op": "answer", "proof": b"a guess"}))
                assert raw.read_to_end(inside) == b""
    assert "does not have the ticket" in secure.await_state("direct", "free")["last_lease"]["detail"]


async def test_a_client_refuses_another_certificate_than_the_grants(secure):
    async with raw.control(secure, "client", ssl=ssl.create_default_context(cafile=secure.ca)) as link:
        offer = Offer(**await granted(secure, link) | {"certificate": "0" * 64})
        with pytest.raises(AuthError, match="not the one that the tracker named"):
            await claim(offer, None, Start(), None)
    await asyncio.to_thread(secure.await_state, "direct", "free")


def test_a_token_that_crosses_the_network_unencrypted_earns_a_warning(lab):
    lab.fleetrpc("tracker", "--host", "0.0.0.0", "--port", 0, "--state-dir", "open").says("unencrypted")
    assert "unencrypted" not in lab.start_tracker().err


def test_a_labs_own_authority_is_not_held_to_the_strict_rules_of_python_3_13(tmp_path, monkeypatch):
    def strict_context(**options):
        context = default_context(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    default_context = ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", strict_context)
    trustme.CA().cert_pem.write_to_path(tmp_path / "authority.pem")
    assert not trusting(tmp_path / "authority.pem").verify_flags & ssl.VERIFY_X509_STRICT
    assert trusting(None).verify_flags & ssl.VERIFY_X509_STRICT


def test_sessions_do_not_inherit_the_randomness_of_the_templates_handshake(secure):
    def draw():
        with secure.client.request(name="direct") as session:
            return session.load_module(source="from ssl import RAND_bytes")["RAND_bytes"](16)

    assert len({draw() for _ in range(4)}) == 4


def test_a_holder_can_attach_to_make_room_although_the_new_certificate_does_not_fit(lab, monkeypatch):
    flags = lab.make_certificate()
    monkeypatch.setenv("FLEETRPC_TLS_CA", str(lab.ca))
    lab.start_tracker(*flags)
    worker = lab.start_worker(under=lab.with_own_disk(lab.work_dir, "size=4m"))
    lease = lab.acquire()
    with lab.client.attach(lease) as session:
        assert session.run(["sh", "-c", "cat /dev/zero > filler"]).returncode
    lab.restart_tracker()  # which gives the worker another certificate
    with lab.connect().attach(lease) as session:
        session.remove("filler")
    worker.stop(signal.SIGTERM)
