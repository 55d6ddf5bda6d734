"""Real stores for the tests: a three-member etcd, `reknit rendezvous`, and S3."""

import contextlib
import http.client
import itertools
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

DEADLINE_S = 90

_SHARE = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN_PORTS = range(10_000, 29_000)[_SHARE :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))]
_PORTS = itertools.cycle(random.SystemRandom().sample(_OWN_PORTS, len(_OWN_PORTS)))
"""A port is not held until its server starts, so neither this process nor its siblings may hand it out again."""


def wait_until(condition, what, timeout_s=DEADLINE_S, pause_s=0.01):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what() if callable(what) else what}"
        time.sleep(pause_s)
    return result


def free_port(host="127.0.0.1"):
    """A port below the kernel's ephemeral range, so that no outgoing connection takes it before its server does."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in itertools.islice(_PORTS, 50):
        with contextlib.suppress(OSError), socket.create_server((host, port), family=family):
            return port
    raise OSError(f"cannot listen on {host}")


def require(program, package):
    if shutil.which(program) is None:
        message = f"{program} is not installed (Debian: apt-get install {package})"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(message)


class Etcd:
    """`prefixes` start each member inside a network namespace."""

    def __init__(self, folder: Path, hosts=("127.0.0.1",) * 3, prefixes=((), (), ()), certificates: Path | None = None):
        require("etcd", "etcd-server")
        self.endpoints = [f"{host}:{free_port()}" for host in hosts]
        self.endpoint = ",".join(self.endpoints)
        peers = [f"http://{host}:{free_port()}" for host in hosts]
        self._logs = [folder / f"etcd{member}.log" for member in range(len(hosts))]
        self.processes = []
        for member, log in enumerate(self._logs):
            url = f"{'https' if certificates else 'http'}://{self.endpoints[member]}"
            flags = {
                "name": member,
                "data-dir": folder / f"etcd{member}",
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "listen-peer-urls": peers[member],
                "initial-advertise-peer-urls": peers[member],
                "initial-cluster": ",".join(f"{name}={peer}" for name, peer in enumerate(peers)),
                "logger": "zap",
                # The default from etcd 3.5 on. Without it, a member that returns from a partition forces an election.
                "pre-vote": "true",
            }
            if certificates:
                flags |= {
                    "cert-file": certificates / "server.pem",
                    "key-file": certificates / "server.key",
                    "trusted-ca-file": certificates / "ca.pem",
                    "client-cert-auth": "true",
                }
            with log.open("wb") as output:
                command = [*prefixes[member], "etcd", *(f"--{name}={value}" for name, value in flags.items())]
                self.processes.append(subprocess.Popen(command, stdout=output, stderr=output))

    def __enter__(self):
        try:
            wait_until(lambda: all("serving client traffic" in log.read_text() for log in self._logs), self._last_lines)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def leader(self):
        """The member that won the latest election."""
        terms = {
            int(json.loads(line)["msg"].split()[-1]): member
            for member, log in enumerate(self._logs)
            for line in log.read_text().split("\n")[:-1]
            if "became leader at term" in line
        }
        return terms[max(terms)]

    def _last_lines(self):
        return f"etcd is up: {[log.read_text().splitlines()[-1:] for log in self._logs]}"


class Rendezvous:
    def __init__(self, endpoint="127.0.0.1:0", prefix=()):
        command = [*prefix, sys.executable, "-m", "reknit", "rendezvous", endpoint]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def __enter__(self):
        self.endpoint = self.process.stdout.readline().split()[-1]
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


def make_certificates(folder: Path):
    """An authority, and the certificates that it signs for etcd on loopback and for a client."""
    require("openssl", "openssl")

    def issue(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", f"{name}.key"]
        command = ["openssl", "req", "-x509", "-days", "2", "-subj", f"/CN={name}", "-out", f"{name}.pem", *key]
        subprocess.run([*command, *options], cwd=folder, check=True, capture_output=True)

    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    issue("ca", "-addext", "keyUsage=keyCertSign")
    issue("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    issue("client", *signed)
    issue("stranger")
    return folder


class S3:
    """moto's S3 server, with the bucket `bucket`."""

    def __init__(self, folder: Path):
        self.port, self.log = free_port(), folder / "s3.log"
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """It starts empty, since it keeps its objects in memory."""
        with self.log.open("ab") as output:
            command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(self.port)]
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | self.environment)

        def make_bucket():
            with contextlib.suppress(ConnectionError):
                return self.request("PUT", "/bucket") is not None

        wait_until(make_bucket, lambda: f"S3 is up: {self.log.read_text()}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def request(self, method, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE_S)) as connection:
            connection.request(method, path)
            return connection.getresponse().read().decode()

    def uploads(self):
        """The keys of the multipart uploads that have begun, and have not ended."""
        return re.findall(r"<Key>(.*?)</Key>", self.request("GET", "/bucket?uploads"))

    def downloads(self, name):
        """How many requests have fetched bytes of a file whose name starts so."""
        return len(re.findall(rf"GET /bucket/\S*/{re.escape(name)}", self.log.read_text()))
