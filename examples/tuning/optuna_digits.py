"""Tunes a classifier of digits with Optuna. Each trial is a job, and a poor one is cut short."""

import argparse
import os
import signal

import optuna
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

import trainshed

EPOCHS = 30


def train(alpha: float, crashes: bool) -> float:
    """Runs in a job."""
    pixels, labels = load_digits(return_X_y=True)
    x, x_held, y, y_held = train_test_split(pixels / 16, labels, random_state=0)
    model = SGDClassifier(alpha=alpha, random_state=0)
    for epoch in range(EPOCHS):
        model.partial_fit(x, y, classes=range(10))
        accuracy = float(model.score(x_held, y_held))
        trainshed.report(epoch=epoch, accuracy=accuracy)
        if crashes:
            os.kill(os.getpid(), signal.SIGSEGV)
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--crash", type=int, metavar="TRIAL", help="have that trial segfault")
    arguments = parser.parse_args()
    client = trainshed.connect()

    def objective(trial: optuna.Trial) -> float:
        alpha = trial.suggest_float("alpha", 1e-5, 100, log=True)
        crashes = trial.number == arguments.crash
        job = client.submit(train, (alpha, crashes), name=f"trial-{trial.number}", retries=0)
        try:
            for metrics in job.follow_metrics():
                trial.report(metrics["accuracy"], metrics["epoch"])
                if trial.should_prune() and not crashes:
                    raise optuna.TrialPruned
            return job.result()
        finally:
            job.cancel()

    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.RandomSampler(seed=1),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    study.optimize(objective, arguments.trials, n_jobs=2, catch=[trainshed.JobFailed])
    for trial in study.trials:
        print(f"trial {trial.number}: {trial.state.name.lower()}")
    print(f"best: accuracy {study.best_value:.3f} with alpha {study.best_params['alpha']:.2g}")


if __name__ == "__main__":
    main()
