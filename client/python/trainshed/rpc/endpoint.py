"""Chooses the server to talk to, as the CLI does."""

import contextlib
import ipaddress
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainshed.errors import InvalidOption, TrainshedError
from trainshed.files.home import find_home
from trainshed.rpc.access_code import OWN_CERTIFICATE_NAME, TOKEN_PREFIX, split_access_code
from trainshed.rpc.config import (
    HOST_CONFIG,
    ServerSettings,
    Setting,
    login_file,
    read_config,
    variable,
)

_HOST_AND_PORT = re.compile(r"(?:([a-z0-9_.-]+)|\[([0-9a-f:.]+)\]):([0-9]{1,5})")
_VARIABLES = ("TRAINSHED_SERVER", "TRAINSHED_TOKEN", "TRAINSHED_CA_FILE")


@dataclass(frozen=True)
class Endpoint:
    # A socket's absolute path, or HOST:PORT.
    address: str
    # Whether it is a socket's path, so that the server sees the caller's files.
    is_local: bool
    token: str = field(default="", repr=False)
    # Where the user gave the token, for messages.
    token_source: str = ""
    # Set for the user's private server, which a client may start.
    private_home: Path | None = None
    uses_tls: bool = False
    # The certificates to trust. Empty: gRPC's own list of public authorities.
    trusted_pem: bytes = field(default=b"", repr=False)
    # The name that the certificate must have. Empty: HOST.
    certificate_name: str = ""

    @property
    def is_on_this_machine(self) -> bool:
        return self.is_local or _is_loopback(self.address.rpartition(":")[0].strip("[]"))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse_address(server: Setting) -> Endpoint:
    """With no token, and nothing to trust."""
    address = server.value
    if address.startswith(("/", "unix:")) and address != "unix:":
        path = re.sub(r"^unix:(//(?=/))?", "", address)
        return Endpoint(str(Path(path).absolute()), is_local=True)
    if address.startswith(TOKEN_PREFIX):
        raise server.refusal("this is a token, not an address")
    match = _HOST_AND_PORT.fullmatch(address.lower())
    if not match or not 0 < int(match[3]) < 65536:
        raise server.refusal(
            f"{address!r} is not a server's address; write HOST:PORT, unix:PATH or an absolute path"
        )
    return Endpoint(match[0], is_local=False, uses_tls=not _is_loopback(match[1] or match[2]))


def _is_same_server(first: Setting, second: Setting) -> bool:
    with contextlib.suppress(InvalidOption):
        return _parse_address(first) == _parse_address(second)
    return False


def _read_ca_file(ca_file: Setting) -> bytes:
    try:
        pem = Path(ca_file.value).read_bytes()
    except OSError as error:
        raise ca_file.refusal(f"cannot read {ca_file.value}: {error.strerror}") from None
    if b"-----BEGIN CERTIFICATE-----" not in pem:
        raise ca_file.refusal(f"{ca_file.value} holds no certificate in PEM form")
    return pem


def make_endpoint(settings: ServerSettings) -> Endpoint:
    """A network is crossed with TLS, unless the host is loopback and there is nothing to trust."""
    endpoint = _parse_address(settings.server)
    token, pem = split_access_code(settings.token)
    endpoint = replace(endpoint, token=token, token_source=settings.token.source)
    if endpoint.is_local:
        return endpoint
    if not token:
        raise InvalidOption(
            f"the server at {endpoint.address} needs a token; run the 'trainshed login' line that "
            "its admin gave you, or set TRAINSHED_TOKEN"
        )
    if pem:
        endpoint = replace(endpoint, certificate_name=OWN_CERTIFICATE_NAME)
    elif settings.ca_file:
        pem = _read_ca_file(settings.ca_file)
    return replace(endpoint, trusted_pem=pem, uses_tls=endpoint.uses_tls or bool(pem))


def choose_endpoint(
    address: str | os.PathLike[str] | None = None,
    token: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    config: Path = HOST_CONFIG,
) -> Endpoint:
    """The first that is set: `address`, TRAINSHED_SERVER, the login, `config`, the private server.

    A saved token is sent only to the server that it was saved for.
    """
    settings = ServerSettings(*map(variable, _VARIABLES))
    if address is not None:
        settings.server = Setting(os.fspath(address), "the server's address")
    if token is not None:
        settings.token = Setting(token.strip(), "the call of connect")
    if ca_file:
        settings.ca_file = Setting(os.fspath(ca_file), "ca_file")
    named = address is not None or bool(settings.server)
    login = login_file()
    # After a change of user, HOME may be a folder that cannot even be entered.
    for file in (login, config) if login and os.path.exists(login) else (config,):
        try:
            saved = read_config(file)
        except TrainshedError:
            # A damaged file does not stand in the way of someone who has said all that is needed.
            if named and (settings.token or _parse_address(settings.server).is_local):
                continue
            raise
        if saved and not named:
            named, settings.server = True, saved.server
        if saved and _is_same_server(settings.server, saved.server):
            settings.token = settings.token or saved.token
            settings.ca_file = settings.ca_file or saved.ca_file
    if named:
        return make_endpoint(settings)
    home = find_home()
    return Endpoint(str(home / "server.sock"), is_local=True, private_home=home)
