"""A worker behind a real NAT, in network namespaces that have no way out:

office (tracker, clients) 10.201.1.1 -- 10.201.1.2 router 10.201.2.1 -- 10.201.2.2 device
"""

import json
import os
import sys

import pytest

import tvm_peers
from lab import FLEETRPC, WAIT_SECONDS, need_namespace, program, until

pytestmark = pytest.mark.slow

NAT = """
table ip lab {
    chain nat { type nat hook postrouting priority 100; oifname "office" masquerade; }
    chain gate { type filter hook forward priority 0; }
    chain inbound { type filter hook forward priority 1; iifname "office" ct state new drop; }
}
"""
HOLDER = """
from fleetrpc.client import connect_tracker
with connect_tracker() as tracker, tracker.request("board") as session:
    print("relayed" if session.relayed else "direct", session.get_function("scale")(2))
    session.get_function("sleep")(600)
"""


class Site:
    def __init__(self, lab):
        need_namespace("net")
        self.lab = lab
        self.pids = {name: lab.spawn("unshare", "--net", "sleep", 600).pid for name in ("office", "router", "device")}
        own = os.readlink("/proc/self/ns/net")
        until(lambda: all(os.readlink(f"/proc/{pid}/ns/net") != own for pid in self.pids.values()))
        ip = program("ip")
        for name, net, near, far in ("office", 1, 2, 1), ("device", 2, 1, 2):
            self.do("router", ip, "link", "add", name, "type", "veth", "peer", "name", "eth", "netns", self.pids[name])
            for where, link, host in ("router", name, near), (name, "eth", far):
                self.do(where, ip, "address", "add", f"10.201.{net}.{host}/24", "dev", link)
                self.do(where, ip, "link", "set", link, "up")
            self.do(name, ip, "link", "set", "lo", "up")
            self.do(name, ip, "route", "add", "default", "via", f"10.201.{net}.{near}")
        self.do("router", "sh", "-c", "grep -q 1 $0 || echo 1 > $0", "/proc/sys/net/ipv4/ip_forward")
        self.nft(NAT)
        flags = (
            "--host",
            "0.0.0.0",
            "--heartbeat",
            0.5,
            "--state-dir",
            "state",
            "--tvm-allow",
            "10.201.0.0/16,127.0.0.1",
        )
        self.start("office", *FLEETRPC, "tracker", *flags).says("listening")
        lab.address = "10.201.1.1:9190"
        self.worker = self.start("device", *FLEETRPC, "worker", *lab.worker_flags("w1"), "--key", "board")
        self.await_state("free")

    def start(self, where, *command):
        env = self.lab.without(self.lab.hidden) if where == "device" else {}
        return self.lab.spawn("nsenter", "--net", "--target", self.pids[where], *command, env=env)

    def do(self, where, *command):
        process = self.start(where, *command)
        assert process.wait(WAIT_SECONDS) == 0, process.err
        return process.out

    def nft(self, rules):
        self.do("router", program("nft"), rules)

    def await_state(self, state):
        until(lambda: json.loads(self.do("office", *FLEETRPC, "status", "--json"))["keys"].get("board", {}).get(state))


def test_nat_a_silent_drop_and_healing(lab):
    site = Site(lab)
    assert "unencrypted" in site.worker.err
    assert "relayed, since 10.201.2.2" in site.do("office", *FLEETRPC, "doctor", "--key", "board")
    holder = site.start("office", sys.executable, "-u", "-c", HOLDER)
    holder.says("relayed 4")
    site.nft("add rule ip lab gate drop")
    holder.says("WorkerLostError: worker w1")
    site.await_state("offline")
    waiter = site.start("office", *FLEETRPC, "call", "--key", "board", "scale", "4")
    waiter.says("none online")
    site.nft("flush chain ip lab gate")
    assert (waiter.wait(), waiter.out) == (0, "8\n")


def test_a_tvm_server_on_the_trackers_loopback_is_reached_from_elsewhere(lab):
    site = Site(lab)
    serve = (
        "import time; from tvm import rpc; s = rpc.Server('127.0.0.1', key='phone', tracker_addr=('127.0.0.1', 9190))"
    )
    server = site.start("office", sys.executable, "-c", f"{serve}; time.sleep(600)")
    use = "from tvm import rpc; s = rpc.connect_tracker('10.201.1.1', 9190).request('phone')"
    with tvm_peers.stopping(server):
        assert site.do("router", sys.executable, "-c", f"{use}; print(s.get_function('rpc.test.addone')(1))") == "2\n"
