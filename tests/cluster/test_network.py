"""Two nodes and three NATS servers, each in a network namespace that the test makes for itself."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import servers
from tests.cluster.test_nodes import Chain
from tests.conftest import lacking
from tests.servers import wait_until
from tests.support import Customer

ADDRESSES = {name: f"10.99.0.{at}" for at, name in enumerate(["n0", "n1", "n2", "hq", "branch"], 1)}


class Network:
    """A bridge in a namespace of its own, so that nothing here touches the machine's interfaces."""

    def __init__(self, stack):
        for name in ["hub", *ADDRESSES]:
            if (
                not shutil.which("ip")
                or subprocess.run(["ip", "netns", "add", self.name(name)], capture_output=True).returncode
            ):
                lacking("network namespaces cannot be made here")
            stack.callback(subprocess.run, ["ip", "netns", "delete", self.name(name)])
        self.ip("hub", "link add bridge0 up type bridge")
        for name, address in ADDRESSES.items():
            self.ip(
                "hub", f"link add name to-{name} up master bridge0 type veth peer name eth0 netns {self.name(name)}"
            )
            for command in ("link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0"):
                self.ip(name, command)

    def name(self, host):
        return f"restante-{os.getpid()}-{host}"

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.name(host), *command.split()], check=True)

    def inside(self, host):
        return ["ip", "netns", "exec", self.name(host)]

    def plug(self, host, is_in):
        self.ip("hub", f"link set to-{host} {'master bridge0' if is_in else 'nomaster'}")


class Member(servers.Nats):
    def __init__(self, network, host):
        super().__init__()
        self.network, self.host = network, host

    def command(self):
        routes = ",".join(f"nats://{ADDRESSES[f'n{at}']}:6222" for at in range(3))
        cluster = ["--cluster_name", "bus", "--cluster", f"nats://{ADDRESSES[self.host]}:6222", "--routes", routes]
        own = ["-js", "-sd", self.folder / "data", "-n", self.host, "-a", ADDRESSES[self.host]]
        return [*self.network.inside(self.host), self.program, *own, *cluster]

    def is_ready(self):
        return True  # the nodes have to cope with one that is not

    def leads(self):
        return (self.folder / "log").read_text().count("new stream leader for '$G > restante_chain_to_branch'")


@pytest.mark.timeout(600)
def test_every_payment_arrives_once_and_in_order_whatever_the_network_does(stack, new_db, start):
    network = Network(stack)
    try:
        members = [stack.enter_context(Member(network, f"n{at}")) for at in range(2)]
    except servers.NotInstalled as missing:
        lacking(str(missing))
    bus = ",".join(f"nats://{ADDRESSES[f'n{at}']}:4222" for at in range(3))
    exchange = Chain(bus, new_db, lambda *arguments: start(*arguments, prefix=network.inside(arguments[-1])))
    wait_until(lambda: any("metadata leader" in (member.folder / "log").read_text() for member in members))
    members.append(stack.enter_context(Member(network, "n2")))  # late, and still it gets its replicas

    def pay_and_wait():
        exchange.pay(1000)
        exchange.wait_until_paid(150)

    pay_and_wait()
    assert all(list(member.folder.rglob(f"restante_chain_to_{node}")) for member in members for node in exchange.runs)

    exchange.pay(20_000)
    leader = max(members, key=Member.leads)
    with leader.down():
        pay_and_wait()

    network.plug("branch", False)
    exchange.pay(5000)
    exchange.out.publish_many(map(Customer, range(50_000)))
    wait_until(lambda: exchange.office.count("customers") == 50_000)
    exchange.runs["hq"].wait_for("Node 'branch' is not heard")
    assert exchange.branch.count("customers") == 0
    network.plug("branch", True)
    pay_and_wait()
    wait_until(lambda: exchange.branch.count("customers") == 50_000)

    for run in exchange.runs.values():
        exchange.pay(5000)
        run.restart()
    pay_and_wait()

    for member in members:
        with member.down():
            shutil.copytree(member.folder / "data", Path(member.host))
    pay_and_wait()
    for is_wiped in (False, True):
        exchange.pay(5000)
        for member in members:
            member.stop()
            shutil.rmtree(member.folder / "data")
        for member in members:
            if not is_wiped:
                shutil.copytree(Path(member.host), member.folder / "data")
            member.start()
        pay_and_wait()
