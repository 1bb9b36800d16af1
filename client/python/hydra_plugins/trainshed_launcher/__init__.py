"""Runs each job of a Hydra sweep as a Trainshed job: `python app.py -m hydra/launcher=trainshed`.

Hydra imports this in every program, so the client is loaded only for a launch.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.plugins.launcher import Launcher
from omegaconf import OmegaConf, open_dict

import trainshed
from trainshed.options import Options

if TYPE_CHECKING:
    from trainshed.executor import Future

_log = logging.getLogger(__name__)


class TrainshedLauncher(Launcher):  # type: ignore[misc]
    def __init__(self, max_parallel: int | None = None, **options: Any) -> None:
        self._max_parallel = max_parallel
        self._options = OmegaConf.to_container(OmegaConf.create(options), resolve=True)

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._context, self._task, self._config = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[Any]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(self._config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
        # Loading one changes Hydra's singletons, which must hold still while calls are packed.
        configs = [
            self._load(overrides, number)
            for number, overrides in enumerate(job_overrides, initial_job_idx)
        ]
        with trainshed.Executor(self._max_parallel, **self._options) as executor:
            _log.info("Launching %d jobs on %s", len(configs), executor.client.address)
            futures = [self._submit(executor, config) for config in configs]
            return [self._collect(*run) for run in zip(futures, configs, strict=True)]

    def _load(self, overrides: Sequence[str], number: int) -> Any:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        return config

    def _submit(self, executor: trainshed.Executor, config: Any) -> Future[Any]:
        from trainshed.runtime.hydra_run import run

        job = config.hydra.job
        _log.info("\t#%d : %s", job.num, " ".join(filter_overrides(config.hydra.overrides.task)))
        name = self._options.get("name") or f"{job.name}-{job.num}"
        arguments = (self._task, config, self._context, Singleton.get_state())
        return executor.submit_with(run, arguments, name=name)

    def _collect(self, future: Future[Any], config: Any) -> Any:
        error = future.exception()
        if future.job and (results := future.job.status().results) and results.file_count:
            # A run in a private folder wrote its part of the sweep's folder there.
            with contextlib.suppress(trainshed.NotFound):
                future.job.fetch(".", only=str(self._config.hydra.sweep.dir))
        if error is None:
            return future.result()
        _log.error("#%d failed: %s", config.hydra.job.num, error)
        overrides = list(config.hydra.overrides.task)
        return JobReturn(overrides, config, status=JobStatus.FAILED, _return_value=error)


# A plain dict, as a class of this module would have to be importable in every job.
ConfigStore.instance().store(
    group="hydra/launcher",
    name="trainshed",
    node={"_target_": f"{__name__}.TrainshedLauncher", "max_parallel": None}
    | dict.fromkeys(Options.__annotations__),
    provider="trainshed",
)
