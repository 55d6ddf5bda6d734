import pytest

SCRIPT = """
    import reknit
    job, state = reknit.init(), {{"begun": 0, "list": []}}
    job.track(state=state)
    for step in job.steps(range(8), global_batch_size=2, micro_batch_size=1):
        {count}
        if state["begun"] + len(state["list"]) > {limit}:
            break
        for _ in step:
            if step.number == 3 and job.rank == 1:
                mark("inside")
            elif step.number == 3 and not os.path.exists("mended"):
                wait_for("inside")
                raise OSError("a bad sample")
"""


@pytest.mark.parametrize(
    ("count", "limit", "status", "words"),
    [
        ('state["begun"] += 1', 3, 0, "saved step 3 "),
        ('state["list"].append(1)', 3, 1, "Move it below the inner loop"),
        ('state["list"].append(1)', 9, 1, "has changed state a second time"),
    ],
)
def test_a_resume_inside_a_step_repeats_the_code_above_the_inner_loop_or_is_refused(run, count, limit, status, words):
    script = SCRIPT.format(count=count, limit=limit)
    run(script, 2, "--max-restarts 0").end_with(1)
    (run.folder / "mended").touch()
    assert words in run(script, 1).end_with(status).stderr
