"""Calls to one server, repeated when it goes away and comes back."""

import contextlib
import os
import re
import threading
import time
import urllib.parse
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from trainshed.errors import NotFound, ServerError, ServerUnavailable
from trainshed.rpc import local_socket, private_server
from trainshed.rpc.endpoint import Endpoint
from trainshed.rpc.network_failure import explain_unreachable
from trainshed.rpc.protocol import Message, message_class, method_path
from trainshed.rpc.resolver import resolve
from trainshed.units import MIB, format_duration

T = TypeVar("T")
Notify = Callable[[str], None]

_CALL_TIMEOUT = 30.0
# How long a call goes on trying a server that has answered before.
_PATIENCE = 30.0
_NETWORK_PATIENCE = 120.0
# An outage that is over by then is not worth a word.
_BLIP = 1.0
# Each side pings after this long a silence, and gives the connection up after as long again.
_KEEP_ALIVE_MS = 10_000
_PROBE_INTERVAL = 0.05
_FAILED_RESTART_INTERVAL = 5.0
_RESOLVE_INTERVAL = 1.0
# A server that shuts down cancels the calls that are under way.
_TRANSIENT = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")
_NETWORK_OPTIONS: dict[str, int | str] = {
    "grpc.max_reconnect_backoff_ms": 2000,
    # Despite its name, this is how long one try to connect may take.
    "grpc.min_reconnect_backoff_ms": _KEEP_ALIVE_MS,
    "grpc.keepalive_time_ms": _KEEP_ALIVE_MS,
    "grpc.keepalive_timeout_ms": _KEEP_ALIVE_MS,
    "grpc.http2.ping_timeout_ms": _KEEP_ALIVE_MS,
    # A job may be silent for hours while its follower waits.
    "grpc.http2.max_pings_without_data": 0,
}


class _Forks:
    """gRPC's threads do not survive a fork, and in the child any call would wait for them."""

    has_connected = False
    is_child = False

    @classmethod
    def note_fork(cls) -> None:
        cls.is_child = cls.has_connected

    @classmethod
    def check(cls) -> None:
        if cls.is_child:
            raise ServerUnavailable(
                "this process is a fork of one that had connected to Trainshed, and gRPC does not "
                "survive a fork; connect only after the fork, or use multiprocessing's 'spawn' or "
                "'forkserver' start method"
            )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Forks.note_fork)


def code_of(error: Any) -> str:
    return str(error.code().name)


def is_transient(error: Any) -> bool:
    return code_of(error) in _TRANSIENT


class Connection:
    """Thread-safe. Bulk data has a socket of its own, so that it never delays control messages."""

    def __init__(self, endpoint: Endpoint, notify: Notify) -> None:
        _Forks.check()
        self.endpoint = endpoint
        self.notify = notify
        self._metadata = [("authorization", f"Bearer {endpoint.token}")] if endpoint.token else []
        # So that a job which waits for another is not taken for hung.
        if re.fullmatch("[0-9]+", own_job := os.environ.get("TRAINSHED_JOB_ID", "")):
            self._metadata.append(("trainshed-job", own_job))
        self.has_answered = False
        # Who the server takes the caller for, once a client has asked.
        self.user = ""
        self._closed = False
        if endpoint.private_home:
            private_server.ensure_running(endpoint.private_home)
        elif endpoint.is_local and not local_socket.is_listening(endpoint.address):
            raise ServerUnavailable(f"no server is running at {endpoint.address}")
        held = contextlib.ExitStack()
        self._release = weakref.finalize(self, held.close)
        self._resolved = time.monotonic()
        if endpoint.is_local:
            name = held.enter_context(local_socket.short_name(endpoint.address))
            self._connect("unix:" + urllib.parse.quote(os.fsencode(name)))
        else:
            self._connect(resolve(endpoint.address))

    def _connect(self, target: str) -> None:
        _Forks.has_connected = True
        self._target, self._control, self._bulk = target, self._dial(target), self._dial(target)
        self._methods: dict[str, Any] = {}

    def resolve_again(self) -> None:
        """A restarted server may be back under the same name at another address."""
        if self.endpoint.is_local or time.monotonic() < self._resolved + _RESOLVE_INTERVAL:
            return
        self._resolved = time.monotonic()
        with contextlib.suppress(ServerUnavailable):
            target = resolve(self.endpoint.address)
            if set(re.findall(r"\[.*?]", target)) != set(re.findall(r"\[.*?]", self._target)):
                self._connect(target)

    def _dial(self, target: str) -> Any:
        options: dict[str, int | str] = {
            "grpc.max_receive_message_length": 64 * MIB,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 500,
            "grpc.use_local_subchannel_pool": 1,
            # gRPC would hold on to what was sent, to send it again by itself.
            "grpc.enable_retries": 0,
            "grpc.enable_http_proxy": 0,
        }
        if self.endpoint.is_local:
            options["grpc.default_authority"] = "localhost"
        else:
            options |= _NETWORK_OPTIONS
            # Which is also the name that the certificate must have, unless the code says another.
            options["grpc.default_authority"] = (
                self.endpoint.certificate_name or self.endpoint.address
            )
        if not self.endpoint.uses_tls:
            return grpc.insecure_channel(target, list(options.items()))
        if self.endpoint.certificate_name:
            options["grpc.ssl_target_name_override"] = self.endpoint.certificate_name
        credentials = grpc.ssl_channel_credentials(self.endpoint.trusted_pem or None)
        return grpc.secure_channel(target, credentials, list(options.items()))

    def close(self) -> None:
        self._closed = True
        if not _Forks.is_child:
            self._control.close()
            self._bulk.close()
        self._release()

    def start(self, kind: str, method: str, request: Any, timeout: float | None = None) -> Any:
        """Tries a call once. `kind` is gRPC's word for it, such as "unary_stream"."""
        self.check_open()
        methods = self._methods
        if method not in methods:
            is_bulk = method in ("WriteBlob", "WriteBlobs", "ReadFile")
            methods[method] = getattr(self._bulk if is_bulk else self._control, kind)(
                method_path(method),
                request_serializer=message_class(f"{method}Request").SerializeToString,
                response_deserializer=message_class(f"{method}Response").FromString,
            )
        return methods[method](request, timeout=timeout, metadata=self._metadata)

    def call_once(self, method: str, **fields: Any) -> Message:
        request = message_class(f"{method}Request")(**fields)
        return self.start("unary_unary", method, request, _CALL_TIMEOUT)

    def call(self, method: str, **fields: Any) -> Message:
        return self.retry(lambda: self.call_once(method, **fields))

    def retry(self, action: Callable[[], T]) -> T:
        outage = Outage(self)
        while True:
            try:
                result = action()
            except grpc.RpcError as error:
                outage.ride_out(error)
            else:
                self.has_answered = True
                return result

    def refusal(self, error: Any) -> ServerError:
        code = code_of(error)
        message = error.details() or code
        if code == "UNAUTHENTICATED" and self.endpoint.token:
            message = (
                f"the server at {self.endpoint.address} refused the token from "
                f"{self.endpoint.token_source}: {message}"
            )
        return (NotFound if code == "NOT_FOUND" else ServerError)(message, code)

    def check_open(self) -> None:
        _Forks.check()
        if self._closed:
            raise ServerUnavailable("the client has been closed")


class Outage:
    """What one caller does between tries. `stop` cuts its waits short."""

    def __init__(self, connection: Connection, stop: threading.Event | None = None) -> None:
        self._connection = connection
        self._endpoint = connection.endpoint
        self._stop = stop or threading.Event()
        self._start: float | None = None
        self._told = False

    def end(self) -> None:
        """The server has answered."""
        self._start = None
        self._told = False

    def ride_out(self, error: Any) -> None:
        """Returns when it is worth trying again, for a limited time."""
        self._raise_unless_transient(error)
        if self._start is None:
            self._start = time.monotonic()
        waited = time.monotonic() - self._start
        # A wrong address or certificate should not take minutes to find out.
        afar = _NETWORK_PATIENCE if self._connection.has_answered else 0
        if waited >= (_PATIENCE if self._endpoint.is_local else afar):
            raise ServerUnavailable(explain_unreachable(self._endpoint, error)) from None
        if waited > _BLIP and not self._endpoint.is_local and not self._told:
            self._told = True
            self._connection.notify(
                f"lost the connection to {self._endpoint.address}; "
                f"trying again for {format_duration(afar)}"
            )
        self._stop.wait(_PROBE_INTERVAL * (4 if self._told else 1))
        if self._endpoint.private_home and not self._stop.is_set():
            private_server.ensure_running(self._endpoint.private_home)

    def outlast(self, error: Any, job_id: str) -> None:
        """The same with no limit. It starts a server that crashed, but not one that was stopped."""
        self._raise_unless_transient(error)
        self._stop.wait(_PROBE_INTERVAL * (4 if self._told else 1))
        problem = None if self._stop.is_set() else self._find_problem()
        if problem and not self._told:
            self._told = True
            self._connection.notify(
                f"{problem}; job {job_id} is safe, and this waits for the server to come back"
            )

    def _raise_unless_transient(self, error: Any) -> None:
        self._connection.check_open()
        if not is_transient(error):
            raise self._connection.refusal(error) from None
        self._connection.resolve_again()

    def _find_problem(self) -> str | None:
        address, home = self._endpoint.address, self._endpoint.private_home
        if not self._endpoint.is_local:
            return f"lost the connection to {address}"
        if local_socket.is_listening(address):
            return None
        if home is None:
            return f"no server is running at {address}"
        if not home.exists():
            raise NotFound(f"the server's folder {home} is gone", "NOT_FOUND")
        if private_server.has_crashed(home):
            try:
                private_server.ensure_running(home)
            except ServerUnavailable as error:
                self._stop.wait(_FAILED_RESTART_INTERVAL)
                return str(error)
        elif not private_server.is_alive(home) and not os.path.exists(address):
            return "the server was stopped"
        return None
