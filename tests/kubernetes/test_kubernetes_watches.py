"""The client of Kubernetes' API, against a scripted one: a real one expires no watch on demand."""

import pytest
from cluster.scripted_api import ScriptedApi, certificate, server_flags
from pods import waits_for

from harness import TIMEOUT, wait_until


@pytest.fixture
def api(tmp_path):
    with ScriptedApi(tmp_path).serving() as api:
        yield api


def test_a_watch_resumes_where_it_ended_and_starts_afresh_once_expired(api, shed, tmp_path):
    shed.start(*server_flags(shed, api.server_port, tmp_path / "api.crt", tmp_path / "token"))
    job_id = shed.submit("--retries=0", "--", "true")
    job = wait_until(lambda: api.made)[0]
    metadata = job["metadata"] | {"uid": "pod", "resourceVersion": "11"}
    pod = {"metadata": metadata, "spec": {"nodeName": "n1"}, "status": {"phase": "Pending"}}

    version, token, events = api.watches.get(timeout=TIMEOUT)
    assert (version, token) == ("10", "first")
    events.put({"type": "ADDED", "object": pod})
    events.put({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "12"}}})
    waits_for(shed, job_id, "waiting for its pod to start on node n1")
    (tmp_path / "token").write_text("second\n")
    events.put(None)

    version, token, events = api.watches.get(timeout=TIMEOUT)
    assert (version, token) == ("12", "second")
    api.pods = [pod | {"status": {"phase": "Failed", "reason": "Evicted"}}]
    events.put({"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}})
    events.put(None)

    assert api.watches.get(timeout=TIMEOUT)[0] == "10"
    [attempt] = shed.wait(job_id)["attempts"]
    assert "Kubernetes evicted its pod on node n1" in attempt["summary"]


def test_a_conflict_is_not_taken_for_an_object_that_exists(api, shed, tmp_path):
    api.refusals = {"Job": ["Conflict"], "Secret": ["Conflict"]}
    shed.start(*server_flags(shed, api.server_port, tmp_path / "api.crt", tmp_path / "token"))
    waits_for(shed, shed.submit("--", "true"), "waiting for Kubernetes: the quota has changed")
    wait_until(lambda: [made["kind"] for made in api.made] == ["Job", "Secret"], timeout=20)


def test_an_api_with_another_certificate_never_sees_the_token(api, shed, tmp_path):
    other = certificate(tmp_path, "other")
    shed.start(*server_flags(shed, api.server_port, other, tmp_path / "token"))
    waits_for(shed, shed.submit("--", "true"), "verification failed")
    assert not api.tokens
