"""A real job with secrets in its command, and a search for them in all that it leaves behind."""

import contextlib
import json
import socket
import socketserver
import threading
import zlib

import pytest
from support.launching import REKNIT_RUN

from reknit import cli

SECRETS = ["Flag7Secret", "Hydra7Secret", "Json7Secret", "Login7Secret", "Query7Secret", "hf_" + "Shape7" * 6]
ARGUMENTS = [
    *("--hub_token", SECRETS[0], f"+db.password={SECRETS[1]}", f'{{"apiKey": "{SECRETS[2]}"}}'),
    *("--data", f"https://me:{SECRETS[3]}@127.0.0.1/a?sig={SECRETS[4]}", "--login", SECRETS[5], "--max_tokens", "512"),
]
FAIL = """
    print("the script says", sys.argv[2], flush=True)
    mark("arguments", json.dumps(sys.argv[1:]))
    raise ValueError(f"refused {sys.argv[2]} and {sys.argv[3].partition('=')[2]} in {sys.argv[1:]}")
"""
HEALING = """
    import fsspec, reknit, torch
    from fsspec.implementations.local import LocalFileSystem

    class Remote(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.rpartition("@")[2])

    fsspec.register_implementation("remote", Remote)
    job = reknit.init(checkpoint_dir=f"remote://me:{os.environ['STORE_LOGIN']}@run/bucket")
    model = torch.nn.Linear(1, 1)
    job.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    for step in job.steps(torch.ones(8, 1), global_batch_size=2, micro_batch_size=1, max_steps=2):
        for x in step:
            step.backward(model(x).sum())
        optimizer.step()
"""


@contextlib.contextmanager
def tapped(endpoint):
    """Yields another endpoint for the store, and a list with all the bytes that each connection has sent to it."""
    host, port = endpoint.split(":")
    sent = []

    def relay(source, target, copy):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                copy += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            sent.append(copy := bytearray())
            with socket.create_connection((host, int(port))) as store:
                threading.Thread(target=relay, args=(store, self.request, bytearray()), daemon=True).start()
                relay(self.request, store, copy)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", sent
        finally:
            server.shutdown()


def with_inflated(stream):
    """The store's larger values are compressed."""
    pieces = [bytes(stream)]
    for start in (index + 4 for index in range(len(stream)) if stream.startswith(b"- z ", index)):
        with contextlib.suppress(zlib.error):
            pieces.append(zlib.decompressobj().decompress(stream[start:]))
    return b"".join(pieces)


@pytest.mark.parametrize("source", [HEALING + FAIL, FAIL], ids=["healing", "plain"])
def test_no_secret_leaves_reknit(launch, tcp_server, tmp_path, capsys, source):
    with tapped(tcp_server.endpoint) as (endpoint, sent):
        flags = (
            f"--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint {endpoint} --rdzv-id {tmp_path.name} --run-dir run "
            "--rdzv-conf is_host=false,last_call_timeout=0 --max-restarts 0"
        )
        command = [*REKNIT_RUN, *flags.split(), launch.script(source), *ARGUMENTS]
        job = launch.start(*command, env={"STORE_LOGIN": "Bucket7Secret"})
        assert job.wait() == 1, job.stderr
    assert json.loads((tmp_path / "arguments").read_text()) == ARGUMENTS
    assert job.stdout == f"the script says {SECRETS[0]}\n"

    run = tmp_path / "run"
    assert [cli.main([*words, str(run)]) for words in (["status"], ["status", "--json"], ["report"])] == [0] * 3
    places = {path.name: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    places |= {"stderr": job.stderr.encode(), "status": capsys.readouterr().out.encode()}
    places["store"] = b"".join(map(with_inflated, sent))
    for name in ("stderr", "status", "store", "report.html", next(run.glob("events*")).name):
        assert b"refused *** and ***" in places[name] and b"512" in places[name], name
    if "checkpoint_dir" in source:
        assert job.events("checkpoint")[-1]["path"].startswith("remote://***:***@run/bucket/step-")
    planted = [*SECRETS, "Bucket7Secret"]
    assert [(name, each) for name, data in places.items() for each in planted if each.encode() in data] == []
