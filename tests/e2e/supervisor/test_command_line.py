import json

from support.launching import REKNIT_RUN


def test_arguments_devices_and_coordinates_reach_the_worker(launch):
    launch.script("mark(f'seen{RANK}', json.dumps([sys.argv[1:], dict(os.environ)]))", "trainer.py")
    arguments = ["--", "--nproc", "a b", "", "\udcff"]
    env = {"CUDA_VISIBLE_DEVICES": "4,5,6", "REKNIT_RANK": "9", "REKNIT_CONTROL": "stale", "REKNIT_SECRET": "kept"}
    job = launch.start(*REKNIT_RUN, "--devices=2,0", "--virtual-local-rank", "-m", "trainer", *arguments, env=env)
    for rank, (argv, seen) in enumerate(map(json.loads, job.succeed().marks("seen0", "seen1"))):
        assert argv == arguments
        assert (seen["CUDA_VISIBLE_DEVICES"], seen["LOCAL_RANK"], seen["REKNIT_DEVICE"]) == ("64"[rank], "0", "cuda:0")
        assert (seen["REKNIT_RANK"], seen["REKNIT_SECRET"]) == (str(rank), "kept")
