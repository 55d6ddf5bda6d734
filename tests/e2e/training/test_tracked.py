def test_a_break_that_comes_of_repeating_the_code_above_the_inner_loop_is_refused(run):
    script = """
        import reknit
        job, state = reknit.init(), {"begun": 0}
        job.track(state=state)
        for step in job.steps(range(8), global_batch_size=2, micro_batch_size=1):
            state["begun"] += 1
            if state["begun"] > 3:
                break
            for _ in step:
                if step.number == 3 and job.rank == 1:
                    mark("inside")
                elif step.number == 3 and not os.path.exists("mended"):
                    wait_for("inside")
                    raise OSError("a bad sample")
    """
    run(script, 2, "--max-restarts 0").end_with(1)
    (run.folder / "mended").touch()
    with_error = run(script, 1).end_with(1)
    assert "Move it below the inner loop" in with_error.stderr
