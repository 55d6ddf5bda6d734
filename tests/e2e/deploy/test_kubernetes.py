"""The manifests, against the schemas that Kubeflow publishes and against a real API server. No pod runs."""

import shutil
import subprocess

import pytest
import yaml
from kubeflow_trainer_api import models
from support.launching import ROOT
from support.servers import Etcd, free_port, make_certificates, wait_until

from reknit.cli.run import CommandLine, _store

OBJECTS = {each["kind"]: each for file in ROOT.glob("deploy/*.yaml") for each in yaml.safe_load_all(file.read_text())}


def unknown_fields(model, given):
    """The models drop what they do not know."""

    def missing(value, kept, path):
        if isinstance(value, dict):
            for key, item in value.items():
                yield from missing(item, kept[key], f"{path}.{key}") if key in kept else [f"{path}.{key}"]
        elif isinstance(value, list):
            for item, other in zip(value, kept, strict=True):
                yield from missing(item, other, path)

    return list(missing(given, model.from_dict(given).to_dict(), ""))


def test_every_field_is_in_its_schema():
    assert not unknown_fields(models.IoK8sApiBatchV1JobSpec, OBJECTS["Job"]["spec"])
    assert not unknown_fields(models.IoK8sApiCoreV1PodTemplateSpec, OBJECTS["StatefulSet"]["spec"]["template"])
    assert not unknown_fields(models.TrainerV1alpha1TrainingRuntime, OBJECTS["TrainingRuntime"])
    assert not unknown_fields(models.TrainerV1alpha1TrainJob, OBJECTS["TrainJob"])
    assert unknown_fields(models.IoK8sApiBatchV1JobSpec, OBJECTS["Job"]["spec"] | {"backoff": 1}) == [".backoff"]


def test_the_flags_parse_and_lead_to_the_manifests_etcd():
    (container,) = OBJECTS["Job"]["spec"]["template"]["spec"]["containers"]
    assert container["args"] == OBJECTS["TrainJob"]["spec"]["trainer"]["args"]
    options, service = CommandLine().parse(container["args"]), OBJECTS["Service"]
    assert _store(options, {}).endpoints == [(service["metadata"]["name"], service["spec"]["ports"][0]["port"])]
    assert options.nnodes[1] == OBJECTS["Job"]["spec"]["completions"]
    assert options.shutdown_timeout < OBJECTS["Job"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("kube-apiserver"), reason="it needs conda-forge's kubernetes-server and -client")
def test_a_real_api_server_accepts_them(tmp_path):
    files, port = make_certificates(tmp_path), free_port()
    (tmp_path / "tokens").write_text("secret,admin,1,system:masters\n")
    kubectl = ["kubectl", f"--server=https://127.0.0.1:{port}", f"--certificate-authority={files}/ca.pem"]
    kubectl += ["--token=secret", "--kubeconfig=/dev/null", f"--cache-dir={tmp_path}/cache"]

    def accepts(manifest):
        command = [*kubectl, "apply", "--dry-run=server", "--validate=strict", "-f", "-"]
        return subprocess.run(command, input=yaml.safe_dump(manifest), text=True).returncode == 0

    with Etcd(tmp_path, hosts=["127.0.0.1"]) as etcd:
        flags = {
            "etcd-servers": f"http://{etcd.endpoint}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "tls-cert-file": files / "server.pem",
            "tls-private-key-file": files / "server.key",
            "token-auth-file": tmp_path / "tokens",
            "service-account-issuer": "test",
            "service-account-key-file": files / "client.pem",
            "service-account-signing-key-file": files / "client.key",
        }
        with subprocess.Popen(["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]) as server:
            try:
                wait_until(lambda: server.poll() or accepts(OBJECTS["Service"]), "the API server answers")
                assert accepts(OBJECTS["Service"]) and accepts(OBJECTS["StatefulSet"]) and accepts(OBJECTS["Job"])
                assert not accepts(OBJECTS["Job"] | {"spec": OBJECTS["Job"]["spec"] | {"completionMode": "NonIndexed"}})
            finally:
                server.kill()
