"""The life of one pod on its node, and the statuses that a kubelet reports of it."""

import contextlib
import http
import math
import re
import secrets
import shutil
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from cluster.api import Api, ApiError, path_of
from cluster.container import Container, Image, Launch
from cluster.network import Network
from cluster.pod_inputs import NotReadyError, PodInputs, quantity
from harness import Json

# What a kubelet gives a pod that it evicts, or that was deleted by force.
LEAST_GRACE_SECONDS = 2
_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1.0
# A kubelet reports that the last container has ended, and the pod's phase only once it has stopped
# the sandbox too, some seconds later.
_SANDBOX_SECONDS = 1.0
_IMAGE_NAME = re.compile(r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@\w+:[0-9a-f]+)?")
# What the API says of a pod that is gone, or whose name another has taken.
_GONE = (http.HTTPStatus.NOT_FOUND, http.HTTPStatus.CONFLICT)


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _unknown(how: str) -> Json:
    message = f"The container could not be located when the pod was {how}"
    return {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown", "message": message}}


def _spawn(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


class Pod:
    """Runs in threads of its own from the moment that it is made."""

    def __init__(
        self, api: Api, pod: Json, images: dict[str, Image], folder: Path, network: Network
    ) -> None:
        self._api = api
        self._images = images
        self._metadata, self._spec = pod["metadata"], pod["spec"]
        self._path = path_of("pods", self._metadata["namespace"], self._metadata["name"])
        self._folder = folder
        folder.mkdir(parents=True)
        self.inputs = PodInputs(api, pod, folder, network)
        self._running: dict[str, Container] = {}
        self._inits = self._spec.get("initContainers", [])
        self._mains = self._spec["containers"]
        waiting = {"reason": "PodInitializing" if self._inits else "ContainerCreating"}
        self._first_state = {"waiting": waiting}
        self._statuses = {
            spec["name"]: {"name": spec["name"], "image": spec["image"], "imageID": ""}
            | {"state": self._first_state, "ready": False, "started": False, "restartCount": 0}
            for spec in self._inits + self._mains
        }
        self._start_time = _now()
        self._phase = "Pending"
        self._conditions: dict[str, Json] = {}
        self._failure: Json = {}
        self._reporting = threading.Lock()
        self._stopping = threading.Event()
        self._kill_time = math.inf
        self._released = threading.Event()
        self._silent = False
        _spawn(self._live)

    def delete(self, grace_seconds: float) -> None:
        """Stops it, reports that, and then takes it out of the API."""
        self._stop(grace_seconds)
        self._released.set()

    def abandon(self, grace_seconds: float) -> None:
        """Stops it without a word."""
        self._silent = True
        self.delete(grace_seconds)

    def evict(self) -> None:
        message = "The node was low on resource: memory. "
        self._failure = {"reason": "Evicted", "message": message}
        self._stop(LEAST_GRACE_SECONDS)

    def container(self, name: str | None) -> Container:
        return self._running[name or self._mains[0]["name"]]

    def log(self, name: str | None) -> Path:
        return self._folder / f"{name or self._mains[0]['name']}.log"

    def _stop(self, grace_seconds: float) -> None:
        self._kill_time = min(self._kill_time, time.monotonic() + grace_seconds)
        self._stopping.set()

    def _live(self) -> None:
        if self._mount_volumes() and all(self._keep(spec, is_init=True) for spec in self._inits):
            for thread in [_spawn(self._keep, spec) for spec in self._mains]:
                thread.join()
            self._stopping.wait(_SANDBOX_SECONDS)
        self._report_end()
        self._released.wait()
        shutil.rmtree(self._folder / "volumes", ignore_errors=True)
        if not self._silent:
            same_pod = {"uid": self._metadata["uid"]}
            self._unless_gone(
                lambda: self._api.delete(self._path, gracePeriodSeconds=0, preconditions=same_pod)
            )

    def _mount_volumes(self) -> bool:
        while not self._stopping.is_set():
            try:
                self.inputs.prepare_volumes()
                return True
            except (NotReadyError, ApiError) as error:
                self._report()
                self._warn("FailedMount", f"MountVolume.SetUp failed: {error}")
                self._stopping.wait(_RETRY_SECONDS)
        return False

    def _keep(self, spec: Json, is_init: bool = False) -> bool:
        """Runs a container as often as the restart policy says. True if it ended well."""
        status = self._statuses[spec["name"]]
        policy = self._spec["restartPolicy"]
        while launch := self._prepare(spec):
            status["restartCount"] += "lastState" in status
            ended = self._run(spec, launch, is_init)
            succeeded = ended["exitCode"] == 0
            self._update(
                spec, state={"terminated": ended}, ready=is_init and succeeded, started=False
            )
            is_done = succeeded and (is_init or policy == "OnFailure")
            if is_done or policy == "Never" or self._stopping.is_set():
                return succeeded
            status["lastState"] = status["state"]
            if status["restartCount"]:
                self._wait(spec, "CrashLoopBackOff", "back-off restarting failed container")
        return False

    def _prepare(self, spec: Json) -> Launch | None:
        """Waits until the container can start. None if the pod is stopped first."""
        name = spec["image"]
        pulled = False
        while not self._stopping.is_set():
            if not _IMAGE_NAME.fullmatch(name):
                problem = f'Failed to apply default image tag "{name}": invalid reference format'
                self._wait(spec, "InvalidImageName", problem)
            elif name in self._images:
                try:
                    if "restartPolicy" in spec:
                        raise NotReadyError("the stand-in for the kubelet has no sidecars")
                    return self.inputs.launch(spec, self._images[name])
                except NotReadyError as error:
                    self._wait(spec, "CreateContainerConfigError", str(error))
            elif spec["imagePullPolicy"] == "Never":
                problem = f'Container image "{name}" is not present with pull policy of Never'
                self._wait(spec, "ErrImageNeverPull", problem)
            else:
                problem = f'failed to pull and unpack image "{name}": not found'
                if pulled:
                    problem = f'Back-off pulling image "{name}": ErrImagePull: {problem}'
                self._wait(spec, "ImagePullBackOff" if pulled else "ErrImagePull", problem)
                pulled = True
        return None

    def _wait(self, spec: Json, reason: str, message: str) -> None:
        state = {"waiting": {"reason": reason, "message": message}}
        if self._statuses[spec["name"]]["state"] != state:
            self._update(spec, state=state)
            self._warn("BackOff" if reason.endswith("BackOff") else "Failed", message)
        self._stopping.wait(_RETRY_SECONDS)

    def _run(self, spec: Json, launch: Launch, is_init: bool) -> Json:
        """Runs a container once, and returns its `terminated` state."""
        identity = {"containerID": f"standin://{secrets.token_hex(32)}"}
        started = {"startedAt": _now()}
        container = self._running[spec["name"]] = Container(launch, self.log(spec["name"]))
        ended = threading.Event()
        if not is_init:
            self._phase = "Running"
        # Apart, since neither a slow API nor a probe may hold up the memory limit.
        prober = _spawn(
            self._probe, spec, container, ended, {"state": {"running": started}} | identity
        )
        limit = spec["resources"].get("limits", {}).get("memory")
        limit_bytes = quantity(limit) if limit else None
        out_of_memory = asked = False
        while (code := container.exit_code()) is None:
            if limit_bytes and container.memory_bytes() > limit_bytes:
                out_of_memory = True
            if out_of_memory or time.monotonic() > self._kill_time:
                container.send(signal.SIGKILL)
            elif self._stopping.is_set() and not asked:
                container.send(signal.SIGTERM)
                asked = True
            time.sleep(_POLL_SECONDS)
        ended.set()
        prober.join()

        log = self.log(spec["name"]).read_bytes()[-2048:]
        message = self.inputs.termination_log(spec).read_bytes()[-4096:]
        reason = "OOMKilled" if out_of_memory else "Error" if code else "Completed"
        if not container.started and code == 1:
            message = log
            # runc checks that the program is there, but its loader is missed only once it runs.
            if not launch.has_program():
                code, reason = 128, "StartError"
        elif code and not message and spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            message = log
        outcome = {"exitCode": code, "reason": reason, "message": message.decode(errors="replace")}
        return outcome | started | {"finishedAt": _now()} | identity

    def _probe(
        self, spec: Json, container: Container, ended: threading.Event, status: Json
    ) -> None:
        """Reports that the container runs, and then what its probes find."""

        def passes(kind: str) -> bool:
            probe = spec.get(kind)
            return probe is None or container.exec(probe["exec"]["command"]).returncode == 0

        def watch(kind: str, until_it_passes: bool) -> None:
            failures = 0
            while kind in spec and not ended.wait(spec[kind]["periodSeconds"]):
                failures = 0 if passes(kind) else failures + 1
                if failures == 0 and until_it_passes:
                    return
                if failures == spec[kind]["failureThreshold"]:
                    container.send(signal.SIGKILL)

        is_main = spec in self._mains
        unprobed = not spec.keys() & {"startupProbe", "readinessProbe"}
        self._update(spec, **status, started="startupProbe" not in spec, ready=is_main and unprobed)
        watch("startupProbe", until_it_passes=True)
        if "livenessProbe" in spec:
            _spawn(watch, "livenessProbe", False)
        while not unprobed and not ended.is_set():
            ready = passes("readinessProbe")
            if ready != self._statuses[spec["name"]]["ready"]:
                self._update(spec, started=True, ready=ready)
            ended.wait(spec.get("readinessProbe", {}).get("periodSeconds"))

    def _update(self, spec: Json, **changes: object) -> None:
        with self._reporting:
            self._statuses[spec["name"]].update(changes)
        # Of a pod that it is stopping, a kubelet reports only the end.
        if not self._stopping.is_set():
            self._report()

    def _report_end(self) -> None:
        for status in self._statuses.values():
            if self._stopping.is_set() and "waiting" in status["state"]:
                status["state"] = _unknown("terminated")
        if self._failure:
            message = self._failure["message"]
            self._condition(
                "DisruptionTarget", True, reason="TerminationByKubelet", message=message
            )
            # It removes an evicted pod's containers at once, and with them their times and codes.
            for spec in self._mains:
                lost = _unknown("deleted.  The container used to be Running")
                self._statuses[spec["name"]].update(state=self._first_state, lastState=lost)
        states = (status["state"].get("terminated", {}) for status in self._statuses.values())
        succeeded = all(state.get("exitCode") == 0 for state in states) and not self._failure
        self._phase = "Succeeded" if succeeded else "Failed"
        self._report(self._failure)

    def _condition(self, kind: str, holds: bool, **details: str) -> None:
        if self._conditions.get(kind, {}).get("status") != str(holds):
            since = {"lastTransitionTime": _now()}
            self._conditions[kind] = {"type": kind, "status": str(holds)} | since | details

    def _report(self, failure: Json | None = None) -> None:
        with self._reporting:
            if self._silent:
                return
            inits = [self._statuses[spec["name"]] for spec in self._inits]
            mains = [self._statuses[spec["name"]] for spec in self._mains]
            self._condition("Initialized", all(status["ready"] for status in inits))
            for kind in ("ContainersReady", "Ready"):
                self._condition(kind, all(status["ready"] for status in mains))
            status = {
                "phase": self._phase,
                "conditions": list(self._conditions.values()),
                "hostIP": self.inputs.network.address,
                "podIP": self.inputs.network.address,
                "startTime": self._start_time,
                "initContainerStatuses": inits,
                "containerStatuses": mains,
            }
            patch = {"metadata": {"uid": self._metadata["uid"]}, "status": status | (failure or {})}
            self._unless_gone(
                lambda: self._api.patch(f"{self._path}/status", patch, "strategic-merge")
            )

    def _unless_gone(self, call: Callable[[], object]) -> None:
        try:
            call()
        except ApiError as error:
            if error.code not in _GONE and "metadata.uid" not in str(error):
                raise

    def _warn(self, reason: str, message: str) -> None:
        subject = {key: self._metadata[key] for key in ("namespace", "name", "uid")}
        event = {
            "metadata": {"name": f"{subject['name']}.{reason.lower()}"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod"} | subject,
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": "kubelet", "host": self._spec["nodeName"]},
            "firstTimestamp": _now(),
            "lastTimestamp": _now(),
            "count": 1,
        }
        # It may have been said already, or the namespace may be on its way out.
        with contextlib.suppress(ApiError):
            self._api.post(path_of("events", subject["namespace"]), event)
