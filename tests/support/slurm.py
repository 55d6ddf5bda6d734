"""A real SLURM whose daemons all run in one network namespace.

It has three nodes for a job, and two spares. A lost node stays lost: one that came back at once could get the
controller's late order to kill its old step, and kill the requeued job's step of the same number.
"""

import contextlib
import os
import secrets
import socket
import subprocess
import time

import psutil
from support.servers import require, wait_until

NODES = ["n1", "n2", "n3", "n4", "n5"]
_CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
KillWait=10
NodeName=n[1-5] NodeHostname={host} NodeAddr={address} Port=[17001-17005] CPUs=64 RealMemory=1000
PartitionName=all Nodes=n[1-5] Default=YES State=UP
"""


class Slurm:
    def __init__(self, folder, network):
        for program, package in {"slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client"}.items():
            require(program, package)
        require("munged", "munge")
        network.add("cluster")
        self.folder, self._mark, address = folder, secrets.token_hex(8), network.addresses["cluster"]
        (folder / "state").mkdir(parents=True)
        (folder / "slurm.conf").write_text(
            _CONFIGURATION.format(host=socket.gethostname().partition(".")[0], address=address, folder=folder)
        )
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # It needs no mount as long as it is not used.
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{address} {socket.gethostname()} {' '.join(NODES)}\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        # `ip netns exec` gives each command mounts of its own, so the machine's file stays as it is.
        self._inside = [*network.inside("cluster"), "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']
        self._inside.append(folder / "hosts")
        self._environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "TEST_CLUSTER": self._mark}
        self._daemons = {}

    def start(self):
        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        self._start("munged", "munged", "-F", "-f", *(f"--{flag}={self.folder / name}" for flag, name in files.items()))
        wait_until((self.folder / "munge.socket").exists, "munged listens")
        self._start("slurmctld", "slurmctld", "-D", "-i")
        for node in NODES:
            (self.folder / f"spool-{node}").mkdir()
            self._start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: self.run("sinfo", "-h", "-t", "idle", "-o", "%D").strip() == "5", "all nodes are idle")

    def run(self, *command, cwd=None, **variables):
        arguments = list(map(str, [*self._inside, *command]))
        done = subprocess.run(arguments, cwd=cwd, env=self._environment | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def job(self, number):
        fields = self.run("scontrol", "show", "job", "-o", number).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)

    def lose(self, node):
        """Kill all that runs on it, and tell the controller what it would find out after some minutes."""
        _kill(self._processes_on(node))
        self._daemons.pop(node).wait()
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=lost")

    def shut_down(self, node, patience_s=10):
        """Ask all that runs on it to end, as systemd does, before it is lost."""
        for process in self._processes_on(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        time.sleep(patience_s)
        self.lose(node)

    def close(self):
        while processes := [process for process, _ in self._processes()]:
            _kill(processes)
        for daemon in self._daemons.values():
            daemon.wait()

    def _start(self, name, *command):
        with (self.folder / f"{name}.out").open("ab") as output:
            arguments, environment = list(map(str, [*self._inside, *command])), self._environment | {"TEST_NODE": name}
            self._daemons[name] = subprocess.Popen(arguments, env=environment, stdout=output, stderr=output)

    def _processes_on(self, node):
        return [each for each, env in self._processes() if node in (env.get("TEST_NODE"), env.get("SLURMD_NODENAME"))]

    def _processes(self):
        """Those of this cluster, each with its variables. They leave their parents, so only a variable marks them."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if (variables := process.environ()).get("TEST_CLUSTER") == self._mark:
                    if (parent := process.parent()) and parent.name() == "slurmstepd":  # It has erased its own.
                        yield parent, variables
                    yield process, variables


def _kill(processes):
    """Children die first. Linux wakes a stopped orphan with SIGHUP, on which srun kills the tasks on every node."""
    depths = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
            depths[process] = len(process.parents())
    for process in sorted(depths, key=depths.get, reverse=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
