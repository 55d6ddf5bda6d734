"""Two experiments never become one: through a store, through a node's old files, or through a folder."""

import pytest

import reknit

SCRIPT = """
    import reknit
    job = reknit.init(checkpoint_every=5, checkpoint_dir=os.environ.get("FOLDER"))
    job.track(state=(state := {"sum": 0}))
    for loop in range(int(os.environ.get("LOOPS", 1))):
        for step in job.steps(range(9), global_batch_size=2, micro_batch_size=1, max_steps=int(os.environ["STEPS"])):
            list(step)
            state["sum"] += int(sys.argv[1])
            if step.number == 2:
                job.checkpoint("best")
            if step.number == 3:
                mark("training")
            if step.number >= 3 and step.world_size == 1 and os.path.exists("hold"):
                time.sleep(0.1)
    print(f"sum={state['sum']}")
"""


@pytest.fixture
def node(launch, tcp_server, tmp_path):
    def start(name, argument, flags="", steps=600):
        (tmp_path / "hold").touch()
        store = f"--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint {tcp_server.endpoint} --rdzv-id {tmp_path.name}"
        own = f"--rdzv-conf is_host=false,last_call_timeout=0 --node-name {name} --run-dir {name} {flags}"
        return launch(f"{store} {own}", SCRIPT, argument, env={"STEPS": str(steps)})

    return start


def test_a_node_with_another_command_does_not_join_unless_that_is_allowed(node):
    first = node("a", 1)
    first.marks("training")
    stranger = node("b", 2)
    assert stranger.wait() == 2
    assert "its command has `2` in place of `1`" in stranger.stderr and "--rdzv-id of its own" in stranger.stderr
    assert not first.events("regrouping") and not first.events("worker_joined")
    assert "sum=600" in node("c", "01", "--allow changes").succeed().stdout
    assert "sum=600" in first.succeed().stdout


def test_a_late_nodes_checkpoints_of_another_run_are_set_aside_and_it_is_given_this_ones(node, launch, tmp_path):
    launch("--run-dir b", SCRIPT, 7, env={"STEPS": "599"}).succeed()
    old = {path.name for path in tmp_path.glob("b/checkpoints/*.pt")}
    (tmp_path / "training").unlink()
    first = node("a", 1)
    first.marks("training")
    late = node("b", 1).succeed()
    assert "sum=600" in first.succeed().stdout and "of another run, which are now set aside" in late.stderr
    assert {path.stem for path in tmp_path.glob("b/checkpoints/*.other-run")} == old
    for name in "ab":
        assert reknit.load_checkpoint(tmp_path / name, "best")["state"] == {"sum": 2}
        assert reknit.load_checkpoint(tmp_path / name)["state"] == {"sum": 600}


def test_a_script_that_skips_a_finished_loop_does_not_succeed(launch):
    launch("--run-dir run", SCRIPT, 1, env={"STEPS": "4", "LOOPS": "2"}).succeed()
    job = launch("--run-dir run", SCRIPT, 1, env={"STEPS": "4"})
    assert job.wait() == 1 and "Every launch must begin every loop" in job.stderr


def test_a_folder_that_differs_between_the_workers_of_one_machine_is_refused(launch):
    as_hydra_does = "\n    os.mkdir(folder := f'outputs-{os.getpid()}'); os.chdir(folder)"
    job = launch("--nproc-per-node 2", as_hydra_does + SCRIPT, 1, env={"STEPS": "4", "FOLDER": "saved"})
    assert job.wait() == 2 and "on another worker of this machine" in job.stderr
    assert not list(launch.folder.glob("**/*.pt"))
