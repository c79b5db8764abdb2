"""Two network namespaces joined by a link of limited rate. Making them needs root and iproute2."""

import ctypes
import os
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    """Where a rank runs. The default is this machine's loopback."""

    namespace: str | None = None
    interface: str = "lo"
    master: str = "127.0.0.1"

    def enter(self) -> None:
        os.environ.update(MASTER_ADDR=self.master, GLOO_SOCKET_IFNAME=self.interface)
        if self.namespace:
            with open(f"/var/run/netns/{self.namespace}") as file:
                if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"cannot enter network namespace {self.namespace}")


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def linked_hosts(mbit: int | None = None) -> Iterator[list[Host]]:
    names = [f"zeroshard-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, start=1):
            run(f"ip -n {name} address add 10.0.0.{number}/24 dev wire")
            run(f"ip -n {name} link set lo up")
            run(f"ip -n {name} link set wire up")
            if mbit:
                run(f"tc -n {name} qdisc add dev wire root tbf rate {mbit}mbit burst 256kb latency 50ms")
        yield [Host(name, "wire", "10.0.0.1") for name in names]
