"""Who may call what. The methods come from the running server, so a new one is walked too."""

import hashlib
import re
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from harness import TIMEOUT, causes

Code = grpc.StatusCode
SECRET = b"what only ann knows"
DIGEST = hashlib.sha256(SECRET).hexdigest()
WORKERS_OWN = {"ClaimAttempt", "Attend", "AppendLog", "ReportResult", "AnswerChannel"}
BLOB_METHODS = {"FindMissingBlobs", "WriteBlob", "WriteBlobs", "ReadBlob"}


class Api:
    def __init__(self, team):
        grpcurl = ["grpcurl", "-plaintext", "-protoset-out", team.workdir / "all.binpb"]
        subprocess.run(
            [*grpcurl, "unix:server.sock", "describe"],
            cwd=team.home,
            check=True,
            capture_output=True,
        )
        content = (team.workdir / "all.binpb").read_bytes()
        pool = descriptor_pool.DescriptorPool()
        self.methods = {}
        for file in descriptor_pb2.FileDescriptorSet.FromString(content).file:
            for service in pool.AddSerializedFile(
                file.SerializeToString()
            ).services_by_name.values():
                if service.full_name.startswith("trainshed."):
                    self.methods |= {method.name: method for method in service.methods}
        # Protobuf holds classes weakly, and may crash on one that is being collected.
        self.classes = {
            kind: message_factory.GetMessageClass(kind)
            for method in self.methods.values()
            for kind in (method.input_type, method.output_type)
        }
        trusted = grpc.ssl_channel_credentials((team.home / "tls/certificate.pem").read_bytes())
        options = [("grpc.ssl_target_name_override", "trainshed"), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.secure_channel(team.address, trusted, options)

    def raw(self, path, request, credential=None):
        metadata = [("authorization", f"Bearer {credential}")] if credential else []
        return self.channel.stream_stream(path)(iter([request]), metadata=metadata, timeout=TIMEOUT)

    def open(self, name, credential, /, **fields):
        method = self.methods[name]
        request = self.classes[method.input_type](**fields)
        path = f"/{method.containing_service.full_name}/{name}"
        return self.raw(path, request.SerializeToString(), credential)

    def call(self, name, credential, /, **fields):
        parse = self.classes[self.methods[name].output_type].FromString
        return [parse(response) for response in self.open(name, credential, **fields)]

    def code(self, method, credential, /, **fields):
        """How a call ends, which must have given nothing away if it failed."""
        stream = self.open(method, credential, **fields)
        try:
            next(stream, None)
        except grpc.RpcError as error:
            return error.code()
        stream.cancel()
        return Code.OK


@pytest.fixture
def api(team):
    team.listen("--tls", "on")
    api = Api(team)
    assert len(api.methods) > 20
    yield api
    api.channel.close()


def token_of(user):
    return user.env["TRAINSHED_TOKEN"].partition(".")[0]


def credential_of(team, job):
    assignment = (team.home / f"spools/{job}.1/assignment").read_bytes()
    return re.search(rb"worker:[^:]+:[0-9a-f]{64}", assignment)[0].decode()


def aimed_at(job):
    """For each method that can name something of ann's, a request that does."""
    by_id = ["RerunJob", "GetJob", "FollowJob", "CancelJob", "RemoveJob", "MarkFetched"]
    by_id += ["ResumeJob", "ListFiles", "InterruptJob", "FindLogTail"]
    secret = {"location": {"job": job}, "entry": {"digest": DIGEST, "size_bytes": len(SECRET)}}
    return {name: {"id": job} for name in by_id} | {
        "SubmitJob": {"spec": {"command": [b"true"], "after": [job]}},
        "UpdateJob": {"id": job, "suspended": True},
        "SubmitSweep": {
            "spec": {"command": [b"echo", b"{a}"], "after": [job]},
            "sweep": {"typed_grid": [b"a=1"]},
        },
        "GetGroup": {"id": "g1"},
        "WaitGroup": {"id": "g1"},
        "OpenChannel": {"job_id": job},
        "ReadBlob": {"digest": DIGEST, "owner": "ann"},
        "ReadBlobs": {"digests": [DIGEST]},
        "ReadFile": {"file": secret},
        "AddUser": {"name": "ann"},
        "RevokeUser": {"name": "ann"},
    }


@pytest.fixture
def anns_job(team, api, gate):
    """A running job with an upload, the only run of g1. It must be untouched at the end."""
    ann = team.user("ann")
    (ann.workdir / "secret").write_bytes(SECRET)
    ann.cli("sweep", "--grid=a=1", "--env=A={a}", *gate.command)
    [job] = (run["id"] for run in ann.json("list"))
    gate.wait_for_job()
    yield job
    gate.open()
    assert causes(ann.wait(job)) == ["none"]
    assert [each["id"] for each in ann.json("list")] == [job]


def test_every_method_refuses_a_caller_without_a_good_token(team, api, anns_job):
    admin = team.user("eve", "--admin")
    revoked = token_of(admin)
    ended = admin.submit("--", "sh", "-c", "echo here; exec sleep 1000")
    admin.wait_for_output(ended, "here")
    late_worker = credential_of(team, ended)
    admin.cli("cancel", "--force", ended)
    admin.wait(ended)
    team.cli("user", "revoke", "eve")
    good = token_of(team.user("ben"))
    forged_worker = credential_of(team, anns_job)[:-64] + "0" * 64

    requests = aimed_at(anns_job)
    for credential, expected in (
        (None, Code.UNAUTHENTICATED),
        (revoked, Code.UNAUTHENTICATED),
        (good[:-8] + "x" * 8, Code.UNAUTHENTICATED),
        (late_worker, Code.PERMISSION_DENIED),
        (forged_worker, Code.PERMISSION_DENIED),
    ):
        codes = {name: api.code(name, credential, **requests.get(name, {})) for name in api.methods}
        assert codes == dict.fromkeys(api.methods, expected), credential


def test_no_method_gives_a_user_anything_of_anothers(team, api, anns_job):
    ben = token_of(team.user("ben"))
    requests = aimed_at(anns_job)
    admins_own = {"StopServer", "AddUser", "RevokeUser", "ListUsers", "ReadBlob"}
    expected = dict.fromkeys(requests, Code.NOT_FOUND)
    expected |= dict.fromkeys(WORKERS_OWN | admins_own, Code.PERMISSION_DENIED)
    assert {name: api.code(name, ben, **requests.get(name, {})) for name in expected} == expected

    # These name nobody. Each answers as if ben were alone.
    assert set(api.methods) - set(expected) == {
        *("ListJobs", "ListDevices", "GetServer", "OpenDashboard"),
        *("FindMissingBlobs", "WriteBlob", "WriteBlobs"),
    }
    assert not api.call("ListJobs", ben)[0].jobs
    assert [tenant.job_id for tenant in api.call("ListDevices", ben)[0].devices[0].tenants] == [""]
    server = api.call("GetServer", ben)[0].server
    assert (server.user, server.admin) == ("ben", False)
    assert len(api.call("FindMissingBlobs", ben, digests=[DIGEST])[0].missing) == 1
    assert api.code("ReadBlob", ben, digest=DIGEST) == Code.NOT_FOUND
    assert api.code("WriteBlob", ben, digest=DIGEST, size_bytes=1, data=b"x") == Code.DATA_LOSS
    assert api.code("WriteBlobs", ben, contents=[b"x"]) == Code.OK
    assert api.code("WriteBlobs", ben, contents=[b"x"] * 501) == Code.INVALID_ARGUMENT

    admin = token_of(team.user("eve", "--admin"))
    assert [job.id for job in api.call("ListJobs", admin)[0].jobs] == [anns_job]
    for name in ("ReadBlob", "ReadFile"):
        assert api.call(name, admin, **requests[name])[0].data == SECRET


def test_only_its_owner_and_an_admin_reach_into_a_job(team, api, anns_job):
    ben, admin = team.user("ben"), team.user("eve", "--admin")
    for target in ({"port": 6006}, {"exec": {}}, {"input": True}, {"stacks": True}):
        for credential, expected in (
            (None, Code.UNAUTHENTICATED),
            (token_of(ben), Code.NOT_FOUND),
            (credential_of(team, anns_job), Code.PERMISSION_DENIED),
        ):
            assert api.code("OpenChannel", credential, job_id=anns_job, target=target) == expected
    assert api.code("ListFiles", token_of(ben), id=anns_job, now=True) == Code.NOT_FOUND
    assert admin.cli("exec", anns_job, "cat", "secret").stdout == SECRET

    # A job would keep its input from its owner's removal, so not even an admin's may have it.
    spec = {"command": [b"true"], "mounts": [{"job": anns_job, "name": b"data"}]}
    assert api.code("SubmitJob", token_of(ben), spec=spec) == Code.NOT_FOUND
    assert api.code("SubmitJob", token_of(admin), spec=spec) == Code.PERMISSION_DENIED


def test_no_location_leads_out_of_a_jobs_folder(team, api, anns_job):
    ann = team.user("ann")
    key = team.home / "tls/key.pem"
    ann.cli("exec", anns_job, "ln", "-s", key, key.parent, ".")
    ann.cli("exec", anns_job, "cp", "-p", key, "copy")
    entry = {"size_bytes": key.stat().st_size, "modify_time_ns": key.stat().st_mtime_ns}

    def is_read(path):
        location = {"job": anns_job, "area": "FILE_AREA_FOLDER", "path": path.encode()}
        file = {"location": location, "entry": entry, "growing_log": True}
        return api.code("ReadFile", token_of(ann), file=file) == Code.OK

    paths = ["copy", "key.pem", "tls/key.pem", "../../../tls/key.pem", str(key)]
    assert [path for path in paths if is_read(path)] == ["copy"]


def test_a_workers_credential_is_good_for_its_own_attempt_alone(team, api, anns_job):
    # Of another job of ann's, so that only the attempt differs.
    ann = team.user("ann")
    job = ann.submit("--", "sh", "-c", "echo here; exec sleep 1000")
    ann.wait_for_output(job, "here")
    worker = credential_of(team, job)

    requests = aimed_at(anns_job)
    refused = set(api.methods) - WORKERS_OWN - BLOB_METHODS | {"ReadBlob"}
    codes = {name: api.code(name, worker, **requests.get(name, {})) for name in refused}
    assert codes == dict.fromkeys(refused, Code.PERMISSION_DENIED)
    claim = api.call("ClaimAttempt", worker, claimant="another")[0]
    assert (claim.job_id, claim.granted) == (job, False)
    assert api.code("AnswerChannel", worker, channel=1) == Code.NOT_FOUND
    ann.cli("cancel", "--force", job)
    ann.wait(job)
    ann.cli("remove", job)


def test_revoking_a_token_ends_its_open_streams_and_spares_the_others(team, api, anns_job):
    second = token_of(team.user("ann"))
    follower = api.open("FollowJob", second, id=anns_job)
    next(follower)
    channel = api.open("OpenChannel", second, job_id=anns_job)
    team.cli("user", "revoke", "ann", "--token", second.split("_")[1])
    for stream in (follower, channel):
        with pytest.raises(grpc.RpcError) as ended:
            list(stream)
        assert ended.value.code() == Code.UNAUTHENTICATED


def test_the_network_has_health_checks_but_no_reflection_and_no_plain_text(team, api):
    serving = b"\x08\x01"
    assert list(api.raw("/grpc.health.v1.Health/Check", b"")) == [serving]
    for version in ("v1", "v1alpha"):
        path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        assert api.raw(path, b"\x3a\x00").code() == Code.UNIMPLEMENTED
    with grpc.insecure_channel(team.address, [("grpc.enable_http_proxy", 0)]) as plain:
        check = plain.unary_unary("/grpc.health.v1.Health/Check").future(b"", timeout=TIMEOUT)
        assert check.code() == Code.UNAVAILABLE


def test_tokens_outlive_the_server_and_are_stored_hashed(team):
    team.listen("--tls", "on")
    ann, ben = team.user("ann"), team.user("ben")
    team.cli("user", "revoke", "ben")
    ann.cli("run", "--", "true")
    team.kill_server()
    secret = token_of(ann).rpartition("_")[2].encode()
    files = [path for path in team.home.rglob("*") if path.is_file()]
    assert not [path for path in files if secret in path.read_bytes()]
    team.listen("--tls", "on")
    assert len(ann.json("list")) == 1
    assert b"revoked" in ben.cli("list", check=False).stderr
