"""A real Ray cluster on one machine, in a network namespace of its own."""

import json
import os
import re
import secrets
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from support.launching import until
from support.namespaces import Network

RAY = Path(sys.executable).with_name("ray")
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_FAKE_CLUSTER": "1",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_memory_monitor_refresh_ms": "0",
}
_SMALL = ("--object-store-memory", 100_000_000, "--disable-usage-stats", "--block")


class RayCluster:
    """The head has no CPUs, so nothing trains there."""

    def __init__(self, launch):
        self._launch, self._network = launch, Network()
        self._network.add("cluster")
        self.address = f"{self._network.addresses['cluster']}:6379"
        self.home = Path(tempfile.mkdtemp(prefix="ray-"))  # The paths of Ray's sockets must be short.
        self._variables = _SETTINGS | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._variables |= dict.fromkeys(("RAY_TMPDIR", "HOME"), str(self.home))
        self._variables["PATH"] = f"{RAY.parent}:{os.environ['PATH']}"
        self._machines = 0

    def start(self, *command, prefix=(), **variables):
        return self._launch.start(*self._network.inside("cluster"), *prefix, *command, env=self._variables | variables)

    def start_head(self, *, takes_jobs=False, autoscaled=0):
        """With `autoscaled`, Ray's autoscaler starts up to that many machines of one CPU when they are needed."""
        flags = ["--head", "--num-cpus", 0, f"--include-dashboard={takes_jobs}"]
        if autoscaled:
            kinds = {"head": ({"CPU": 0}, 0), "spot": ({"CPU": 1, "object_store_memory": 100_000_000}, autoscaled)}
            settings = {
                "cluster_name": "test",
                "max_workers": autoscaled,
                "provider": {"type": "fake_multinode", "use_node_id_as_ip": True, "disable_node_updaters": True}
                | {"disable_launch_config_check": True},
                "available_node_types": {
                    name: {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}
                    for name, (resources, most) in kinds.items()
                },
                "head_node_type": "head",
                "idle_timeout_minutes": 10,
                **{key: {} for key in ("auth", "file_mounts")},
                **{
                    f"{key}_commands": []
                    for key in ("head_setup", "worker_setup", "worker_start_ray", "initialization")
                },
                "cluster_synced_files": [],
            }
            (file := self.home / "cluster.yaml").write_text(json.dumps(settings))
            flags += ["--autoscaling-config", file]
        return self._start_ray(*flags)

    def add_machine(self, cpus=1, *, own_folder=None):
        """`own_folder` is empty on this machine, and nobody else sees what is written there."""
        mount = ("sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', own_folder) if own_folder else ()
        self._machines += 1
        name = f"{self._machines:08d}"
        flags = ("--address", self.address, "--num-cpus", cpus, "--dashboard-agent-listen-port", 0)
        flags += ("--min-worker-port", 20000 + 500 * self._machines, "--max-worker-port", 20499 + 500 * self._machines)
        machine = self._start_ray(*flags, prefix=mount, RAY_OVERRIDE_NODE_ID_FOR_TESTING=name.ljust(56, "0"))
        machine.name = name
        return machine

    def drain(self, machine):
        reason = ("--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "test")
        node = ("--node-id", machine.name.ljust(56, "0"), "--deadline-remaining-seconds", 120)
        self.start(RAY, "drain-node", "--address", self.address, *node, *reason).succeed()

    def processes(self):
        """Ray's own processes overwrite their environment with their title, so they are found by their namespace."""
        return self._network.processes("cluster")

    def close(self):
        self._launch.close()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self._network.close()
        shutil.rmtree(self.home, ignore_errors=True)

    def _start_ray(self, *flags, **options):
        ray = self.start(RAY, "start", "--node-ip-address", self.address.partition(":")[0], *_SMALL, *flags, **options)
        until(lambda: re.search("Ray runtime started", ray.stdout) or ray.process.poll() is not None)
        assert ray.process.poll() is None, ray.stdout + ray.stderr
        return ray
