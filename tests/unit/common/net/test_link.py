import asyncio
import contextlib
import socket

from fleetrpc.common.net.link import SocketLink
from fleetrpc.common.net.listening import bind
from fleetrpc.common.wire.control import Beat


def test_beats_return_to_their_phase_after_a_stall():
    now, beats = 0, []
    near, far = socket.socketpair()

    def beat():
        beats.append(now)
        return Beat()

    async def live():
        nonlocal now
        link = await SocketLink.over(near)
        link.keep_alive(10, beats=100, beat=beat, phase=0.25)
        for now in [*range(14), *range(40, 70)]:  # noqa: B007 - the loop's clock reads it
            for _ in range(2):
                await asyncio.sleep(0)
        link.close()

    with far, contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.time = lambda: now
        loop.run_until_complete(live())
    assert beats == [3, 13, 40, 53, 63]


def test_everywhere_is_ipv4_on_a_machine_without_ipv6(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    with bind("::", range(1)) as server:
        assert server.getsockname()[0] == "0.0.0.0"
