"""Stands in for a large cluster: each pod gets a node at once, and its worker is a coroutine."""

import asyncio
import base64
import subprocess

import grpc
from google.protobuf import descriptor_pb2, message_factory

from cluster.scripted_api import ScriptedApi
from harness import ROOT

_HEARTBEAT_SECONDS = 0.5
_CAUSE_NONE, _PHASE_RUNNING = 1, 2


def _load_messages(folder):
    command = ["protoc", "--include_imports", f"--descriptor_set_out={folder}/worker.binpb"]
    subprocess.run([*command, "trainshed/v1/worker_service.proto"], cwd=ROOT / "proto", check=True)
    files = descriptor_pb2.FileDescriptorSet.FromString((folder / "worker.binpb").read_bytes())
    classes = message_factory.GetMessages(files.file)
    return {name.rpartition(".")[2]: kind for name, kind in classes.items()}


class SimulatedPods(ScriptedApi):
    """Make it inside the event loop. Workers send heartbeats only while `speaking` is set, so that
    what a start costs can be told from them, and end once `finishing` is."""

    def __init__(self, folder):
        super().__init__(folder)
        self.speaking, self.finishing = asyncio.Event(), asyncio.Event()
        self.running = self.removed = 0
        self._loop = asyncio.get_running_loop()
        self._messages = _load_messages(folder)
        self._events, self._objects = {}, {}

    def on_watch(self, kind, version, token, events):
        self._events[kind] = events

    def on_make(self, made):
        name = made["metadata"]["name"]
        if made["kind"] == "Job":
            self._announce("jobs", made)
            return
        for key, assignment in made["data"].items():
            rank = key.partition(".")[2] or "0"
            labels = made["metadata"]["labels"] | {"batch.kubernetes.io/job-completion-index": rank}
            pod = {"metadata": {"name": f"{name}-{rank}-x", "labels": labels}}
            worker = self._work(
                pod, self._messages["Assignment"].FromString(base64.b64decode(assignment))
            )
            asyncio.run_coroutine_threadsafe(worker, self._loop).add_done_callback(
                lambda done: done.result()
            )

    def on_delete(self, kind, name):
        self._events[kind].put({"type": "DELETED", "object": self._objects.pop((kind, name))})
        self.removed += kind == "pods"

    def _announce(self, kind, item):
        name = item["metadata"]["name"]
        item = item | {"metadata": item["metadata"] | {"uid": name, "resourceVersion": "11"}}
        self._objects[kind, name] = item
        self._events[kind].put({"type": "MODIFIED", "object": item})

    def _show(self, pod, phase, state):
        status = {"phase": phase, "containerStatuses": [{"name": "job", "state": state}]}
        self._announce("pods", pod | {"spec": {"nodeName": "any"}, "status": status})

    async def _work(self, pod, assignment):
        self._show(pod, "Running", {"running": {}})
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        address = assignment.server_address.address
        async with grpc.aio.insecure_channel(address, own_connection) as channel:

            def call(name, shape="unary_unary", **fields):
                request, response = (self._messages[name + end] for end in ("Request", "Response"))
                method = getattr(channel, shape)(
                    f"/trainshed.v1.WorkerService/{name}",
                    request.SerializeToString,
                    response.FromString,
                )
                metadata = [("authorization", f"Bearer {assignment.credential}")]
                return method(request(**fields) if fields else None, metadata=metadata)

            claim = await call("ClaimAttempt", claimant="simulated")
            await self._attend(call("Attend", "stream_stream"), is_gang=claim.workers > 1)
            await call("ReportResult", result={"cause": _CAUSE_NONE})
        self._show(pod, "Succeeded", {"terminated": {"exitCode": 0}})

    async def _attend(self, stream, is_gang):
        usage = self._messages["AttendRequest"](phase=_PHASE_RUNNING, host_bytes=1 << 20)
        usage.gang.ready = is_gang
        await stream.write(usage)
        while is_gang and not (await stream.read()).gang.start:
            pass
        self.running += 1
        await self.speaking.wait()
        while self.speaking.is_set():
            await stream.write(usage)
            await asyncio.sleep(_HEARTBEAT_SECONDS)
        await self.finishing.wait()
        if is_gang:
            usage.gang.ending.cause = _CAUSE_NONE
            await stream.write(usage)
        await stream.done_writing()
