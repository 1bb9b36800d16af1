"""Says why a server cannot be used, from what gRPC reports."""

from typing import Any

from trainshed.rpc.endpoint import Endpoint

_WHOLE_CODE = "use the whole code that 'trainshed user add' printed, or name a CA file"


def _why_untrusted(server: Endpoint) -> str:
    if server.certificate_name:
        return (
            "its certificate is not the one in your access code; if the server has a new one, "
            "ask an admin for a new code"
        )
    if server.trusted_pem:
        return "its certificate has expired, or is not signed by anything in your CA file"
    return f"its certificate is not one that this machine trusts; {_WHOLE_CODE}"


def _causes(server: Endpoint) -> dict[tuple[str, ...], str]:
    """By gRPC's words, which differ between versions. It gives all of these one code."""
    closer = "without TLS would" if server.uses_tls else f"that needs TLS would; {_WHOLE_CODE}"
    return {
        ("connection refused",): "nothing listens there (connection refused)",
        ("no route to host", "is unreachable"): "there is no route to it",
        ("verify failed",): _why_untrusted(server),
        ("hostname verification", "not in peer certificate"): (
            "its certificate is for another name; use the name that it was issued for"
        ),
        ("wrong version number", "packet length too long"): (
            "it does not speak TLS, which this client needs off loopback, or with a certificate "
            "or a CA file"
        ),
        ("deadline exceeded", "timeout", "timed out"): (
            "it does not answer; check the address, and any firewall between"
        ),
        ("socket closed", "connection reset", "end of tcp stream", "broken pipe"): (
            f"it closed the connection, as a server {closer}"
        ),
    }


def explain_unreachable(server: Endpoint, error: Any) -> str:
    """For a transient error: the cause, and what would help."""
    details = str(error.details())
    text = "" if server.is_local else details.lower().replace("_", " ")
    for phrases, cause in _causes(server).items():
        if any(phrase in text for phrase in phrases):
            return f"cannot reach the server at {server.address}: {cause}"
    return f"the server at {server.address} does not answer: {details}"
