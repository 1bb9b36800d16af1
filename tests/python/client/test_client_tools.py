"""concurrent.futures, joblib, Hydra and Optuna, each through one trial's segfault."""

import asyncio
import concurrent.futures
import os
import subprocess
import sys
import textwrap

import pytest

import trainshed
from harness import ROOT, TIMEOUT, wait_until


def run_script(user, source, *args):
    (user.workdir / "app.py").write_text(textwrap.dedent(source))
    return run_python(user, "app.py", *args)


def run_python(user, *words):
    return subprocess.run(
        [sys.executable, *words],
        env=user.env,
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT,
        check=False,
    )


def test_a_segfault_costs_one_future_and_an_exception_stays_itself(client):
    def invert(number):
        if number == 3:
            os.kill(os.getpid(), 11)
        return 1 / number

    with trainshed.Executor(client=client, retries=0) as executor:
        futures = [executor.submit(invert, number) for number in range(5)]
        assert len(list(concurrent.futures.as_completed(futures))) == 5
        assert list(executor.map(pow, [2, 3], [5, 2])) == [32, 9]

        async def through_asyncio():
            return await asyncio.get_running_loop().run_in_executor(executor, invert, 8)

        assert asyncio.run(through_asyncio()) == 0.125
    assert [futures[number].result() for number in (1, 2, 4)] == [1, 0.5, 0.25]
    with pytest.raises(ZeroDivisionError) as raised:
        futures[0].result()
    assert "return 1 / number" in str(raised.value.__cause__)
    assert futures[3].exception().cause == "native_crash"
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(invert, 1)


def test_a_future_is_cancelled_whether_it_runs_or_waits(client, gate):
    with trainshed.Executor(1, client=client) as executor:
        running, waiting = (executor.submit(gate.path.read_text) for _ in range(2))
        gate.wait_for_job()
        assert (running.running(), waiting.running()) == (True, False)
        assert waiting.cancel()
        assert running.cancel()
        assert not concurrent.futures.wait([running, waiting], TIMEOUT).not_done
    with pytest.raises(concurrent.futures.CancelledError):
        running.result()
    assert [job.state for job in client.jobs()] == ["cancelled"]


def test_shutdown_cancels_what_has_not_started_and_ctrl_c_cancels_all(user, gate):
    user.start("--max-running=1")
    executor = trainshed.Executor()
    first = executor.submit(gate.path.read_text)
    gate.wait_for_job()
    second = executor.submit(gate.path.read_text)
    wait_until(lambda: second.job)
    executor.shutdown(wait=False, cancel_futures=True)
    assert (first.cancelled(), second.job.wait().state) == (False, "cancelled")
    with pytest.raises(KeyboardInterrupt), executor:
        raise KeyboardInterrupt
    assert first.job.wait().state == "cancelled"


def test_scikit_learn_searches_through_joblib_and_a_crash_is_retried(user):
    source = """
        import os, joblib, trainshed.joblib
        from sklearn.datasets import load_iris
        from sklearn.model_selection import GridSearchCV
        from sklearn.tree import DecisionTreeClassifier

        class Brittle(DecisionTreeClassifier):
            def fit(self, x, y):
                if self.max_depth == 1 and os.environ.get("TRAINSHED_ATTEMPT") == "1":
                    os.kill(os.getpid(), 11)
                return super().fit(x, y)

        def scores():
            search = GridSearchCV(Brittle(random_state=0), {"max_depth": [1, 3]}, cv=2)
            return list(search.fit(*load_iris(return_X_y=True)).cv_results_["mean_test_score"])

        here = scores()
        with joblib.parallel_config(backend="trainshed", memory="1GiB"):
            assert scores() == here
            try:
                joblib.Parallel()(joblib.delayed(int)(word) for word in "1x")
            except ValueError as error:
                print(error)
    """
    result = run_script(user, source)
    assert (result.returncode, "'x'" in result.stdout) == (0, True), result.stderr
    fits = user.json("list", "--name=_fit_and_score")
    assert sorted(len(job["attempts"]) for job in fits) == [1, 1, 2, 2]
    assert {job["attempts"][0]["host_budget_bytes"] for job in fits} == {1 << 30}


@pytest.mark.parametrize("upload", ["null", "true"])
def test_a_hydra_sweep_finishes_its_other_runs_and_names_the_crash(user, upload):
    (user.workdir / "config.yaml").write_text("lr: 1\ndouble: ${twice:${lr}}\n")
    source = """
        import logging, os, hydra
        from omegaconf import OmegaConf

        OmegaConf.register_new_resolver("twice", lambda number: 2 * number)

        @hydra.main(version_base=None, config_path=".", config_name="config")
        def main(config):
            if config.lr == 2:
                os.kill(os.getpid(), 11)
            logging.info("%s in job %s", config.double, os.environ["TRAINSHED_JOB_ID"])

        main()
    """
    launcher = ["hydra/launcher=trainshed", "hydra.launcher.retries=0", "hydra.sweep.dir=out"]
    result = run_script(
        user, source, "-m", *launcher, f"hydra.launcher.upload={upload}", "lr=1,2,3"
    )
    assert result.returncode == 1
    assert "failed (native_crash)" in result.stderr
    jobs = {job["name"]: job for job in user.json("list")}
    assert jobs["app-1"]["state"] == "failed"
    for number, double in ((0, 2), (2, 6)):
        logged = (user.workdir / f"out/{number}/app.log").read_text()
        assert f"{double} in job {jobs[f'app-{number}']['id']}" in logged


def test_the_optuna_example_prunes_and_outlives_a_crash(user):
    example = ROOT / "examples/tuning/optuna_digits.py"
    result = run_python(user, example, "--trials=10", "--crash=3")
    assert result.returncode == 0, result.stderr
    assert "trial 3: fail\n" in result.stdout
    assert ": pruned\n" in result.stdout
    assert float(result.stdout.partition("best: accuracy ")[2].split()[0]) > 0.9
