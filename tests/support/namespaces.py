"""Network namespaces on a bridge, as machines. The bridge has a namespace too, so the real network is not touched."""

import os
import secrets
import subprocess

import psutil
import pytest
from support.servers import require


class Network:
    def __init__(self):
        if os.geteuid() != 0:
            pytest.skip("network namespaces need root")
        require("ip", "iproute2")
        require("nft", "nftables")
        self._stem = f"reknit-{secrets.token_hex(3)}"
        self._made = []
        self.addresses = {}
        try:
            self._make("hub")
        except subprocess.CalledProcessError:
            if os.environ.get("CI") == "true":
                raise
            pytest.skip("root may not make network namespaces here, as in a container without privileges")
        self._ip("hub", "link add hub type bridge")
        self._ip("hub", "link set dev hub up")

    def add(self, machine):
        self.addresses[machine] = address = f"10.77.0.{len(self.addresses) + 1}"
        self._make(machine)
        self._ip("hub", f"link add to-{machine} type veth peer name eth0 netns {self._stem}-{machine}")
        self._ip("hub", f"link set to-{machine} master hub up")
        for command in ("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"):
            self._ip(machine, command)
        self._ip(machine, "route add default dev eth0")
        self._nft(machine, "add table ip cuts; add chain ip cuts input { type filter hook input priority 0; }")

    def inside(self, machine):
        """The start of a command that runs on `machine`."""
        return ["ip", "netns", "exec", f"{self._stem}-{machine}"]

    def processes(self, machine):
        listed = subprocess.check_output(["ip", "netns", "pids", f"{self._stem}-{machine}"], text=True)
        return [process for process in psutil.process_iter() if str(process.pid) in listed.split()]

    def cut(self, some, others):
        """Drop every packet between the two sets of machines, in silence."""
        for receivers, senders in ((some, others), (others, some)):
            sources = ", ".join(self.addresses[sender] for sender in senders)
            for receiver in receivers:
                self._nft(receiver, f"add rule ip cuts input ip saddr {{ {sources} }} drop")

    def unplug(self, machine):
        """For good. Its peers get no RST when its processes die."""
        self._ip("hub", f"link set to-{machine} down")

    def heal(self):
        for machine in self.addresses:
            self._nft(machine, "flush chain ip cuts input")

    def close(self):
        for name in self._made:
            subprocess.run(["ip", "netns", "delete", name], check=True)

    def _make(self, machine):
        subprocess.run(["ip", "netns", "add", f"{self._stem}-{machine}"], check=True)
        self._made.append(f"{self._stem}-{machine}")

    def _ip(self, machine, command):
        subprocess.run(["ip", "-n", f"{self._stem}-{machine}", *command.split()], check=True)

    def _nft(self, machine, commands):
        subprocess.run([*self.inside(machine), "nft", commands], check=True)
