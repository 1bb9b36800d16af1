"""In a job: one run of a Hydra sweep."""

from collections.abc import Callable
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobStatus, run_job, setup_globals


def run(task: Callable[[Any], Any], config: Any, context: Any, singletons: Any) -> Any:
    setup_globals()
    Singleton.set_state(singletons)
    HydraConfig.instance().set_config(config)
    result = run_job(
        task_function=task,
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=context,
    )
    # Hydra keeps what the task raised, but the job must fail of it to be diagnosed and retried.
    if result.status == JobStatus.FAILED:
        raise result._return_value
    return result
