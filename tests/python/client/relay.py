"""A gRPC server on loopback that asks for a token, and passes each call on to a real server."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc


class CutError(Exception):
    """Raised by a hook, it ends the call as a lost connection would."""


class Relay(grpc.GenericRpcHandler):
    """`on_request` and `on_response` have hooks by method, which get a message and return one."""

    token = "a-token-for-tests"

    def __init__(self, home, key_and_certificate=None):
        self.on_request = {}
        self.on_response = {}
        self.bytes_sent = Counter()
        self._calls = []
        self._home = os.open(home, os.O_PATH)
        self._upstream = grpc.insecure_channel(
            f"unix:/proc/self/fd/{self._home}/server.sock",
            [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)],
        )
        self._server = grpc.server(ThreadPoolExecutor(16), [self])
        if key_and_certificate:
            credentials = grpc.ssl_server_credentials([key_and_certificate])
            port = self._server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = self._server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{port}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()
        self._upstream.close()
        os.close(self._home)

    def cut_all(self):
        """Ends the calls that are open, as a lost connection would."""
        for call, cuts in self._calls:
            cuts.append(CutError())
            call.cancel()

    def service(self, details):
        return grpc.stream_stream_rpc_method_handler(
            lambda requests, context: self._pass_on(details.method, requests, context)
        )

    def _pass_on(self, path, requests, context):
        if dict(context.invocation_metadata()).get("authorization") != f"Bearer {self.token}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "that token is not known here")
        method = path.rpartition("/")[2]
        cuts = []

        def passed_requests():
            try:
                for request in requests:
                    self.bytes_sent[method] += len(request)
                    yield self.on_request.get(method, bytes)(request)
            except (CutError, grpc.RpcError) as cut:
                cuts.append(cut)

        call = self._upstream.stream_stream(path)(passed_requests())
        self._calls.append((call, cuts))
        context.add_callback(call.cancel)
        try:
            for response in call:
                yield self.on_response.get(method, bytes)(response)
        except CutError as cut:
            cuts.append(cut)
        except grpc.RpcError as error:
            if not cuts:
                context.abort(error.code(), error.details())
        if cuts:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the connection was cut")


def at_message(number, action):
    """A hook that calls `action` at that message, counting from 1, and leaves all as they are."""
    seen = 0

    def hook(message):
        nonlocal seen
        seen += 1
        if seen == number:
            action()
        return message

    return hook


def cut():
    raise CutError
