"""Whether listing, removing and the status page get slower as history gets longer."""

import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import grpc

from benchmarks.common import Result, fresh_server, milliseconds
from tests.e2e.harness import TIMEOUT, Shed
from trainshed.rpc.protocol import enum_number, message_class
from trainshed.spec import make_spec

FEW, MANY = 1_000, 100_000
AT_ONCE = 1_000
RUNS = 40


def _call(channel: grpc.Channel, method: str) -> Callable[[bytes], object]:
    stub = channel.unary_unary(f"/trainshed.v1.JobService/{method}")
    return lambda request: stub(request, timeout=TIMEOUT)


def _fill(shed: Shed, channel: grpc.Channel, count: int) -> None:
    """Leaves one running job, and `count` that were submitted as from a shell and cancelled."""
    (shed.workdir / "train.py").write_text("print(1)")
    running = shed.submit("--memory=16M", "--", "sleep", "infinity")
    for _ in range(count // AT_ONCE):
        first = shed.submit("--after", running, "--", "true")
        options = {"after": [first], "workdir": str(shed.workdir)}
        spec = make_spec([b"python", b"train.py"], options, is_local=True)
        request = message_class("SubmitJobRequest")(spec=spec).SerializeToString()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(_call(channel, "SubmitJob"), [request] * (AT_ONCE - 1)))
        shed.cli("cancel", first)


def _open_status_page(shed: Shed) -> Callable[[str], object]:
    link = urlsplit(shed.cli("dashboard", "--no-open").stdout.decode().strip())

    def ask(part: str, secret: str, method: str = "GET") -> dict[str, str]:
        headers = {"Authorization": f"Bearer {secret}"}
        request = Request(f"http://{link.netloc}/api/{part}", headers=headers, method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT) as response:
            return dict(json.load(response))

    session = ask("session", parse_qs(link.fragment)["link"][0], "POST")["session"]
    return lambda part: ask(part, session)


def _actions(shed: Shed, channel: grpc.Channel, count: int) -> dict[str, Callable[[int], object]]:
    get = _open_status_page(shed)
    states = [enum_number("JobState", state) for state in ("running", "failed")]
    by_state = message_class("ListJobsRequest")(states=states).SerializeToString()
    return {
        "`list`": lambda _: shed.cli("list"),
        "A listing by state": lambda _: _call(channel, "ListJobs")(by_state),
        "The status page": lambda _: [get(part) for part in ("overview", "ended")],
        "`remove`": lambda run: shed.cli("remove", 2 + run * count // RUNS),
    }


def _time(action: Callable[[int], object], run: int) -> float:
    start = time.perf_counter()
    action(run)
    return time.perf_counter() - start


def long_history() -> list[Result]:
    with (
        fresh_server() as short,
        fresh_server() as long,
        grpc.insecure_channel(f"unix:{short.home}/server.sock") as to_short,
        grpc.insecure_channel(f"unix:{long.home}/server.sock") as to_long,
    ):
        _fill(short, to_short, FEW)
        _fill(long, to_long, MANY)
        with_few, with_many = _actions(short, to_short, FEW), _actions(long, to_long, MANY)
        results = []
        for name in with_few:
            pairs = [(_time(with_few[name], n), _time(with_many[name], n)) for n in range(RUNS)]
            few, many = map(statistics.median, zip(*pairs, strict=True))
            measured = f"{many / few:.2f}x: {milliseconds(many)} against {milliseconds(few)}"
            subject = f"{name} with {MANY:,} ended jobs, against {FEW:,}"
            results.append(Result(subject, measured, "under 2x", many / few < 2))
    return results
