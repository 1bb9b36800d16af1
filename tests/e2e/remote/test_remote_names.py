"""Clients connect as other programs do."""

import pytest
from two_hosts import access

from harness import HOG
from private_mounts import namespaces_work


@pytest.mark.release_only
def test_a_name_that_only_the_systems_resolver_knows_is_found(team, ann, tmp_path):
    if not namespaces_work():
        pytest.skip("this machine does not let users make mount namespaces")
    team.listen("--tls", "on")
    address, code = access(team, "ann")
    (tmp_path / "nsswitch.conf").write_text("passwd: files\nhosts: lab\n")
    mount = f'mount --bind {tmp_path}/nsswitch.conf /etc/nsswitch.conf && exec "$@"'
    ann.prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    ann.env["LD_LIBRARY_PATH"] = str(HOG.parent)
    ann.cli("login", address.replace("127.0.0.1", "gpu-box.test"), code)
    assert ann.cli("run", "echo", "found").stdout == b"found\n"
    assert "its name is unknown" in ann.refused("login", "other-box.test:7", code)


def test_a_forked_child_is_told_of_the_fork_and_its_parent_goes_on(script):
    source = """
        import multiprocessing, trainshed

        def use(connect):
            try:
                connect().submit(["true"]).result()
                print("ran", flush=True)
            except trainshed.TrainshedError as error:
                print("fork" in str(error), flush=True)

        def in_child(connect):
            child = multiprocessing.get_context("fork").Process(target=use, args=[connect])
            child.start()
            child.join()
            print(child.exitcode, flush=True)

        in_child(trainshed.connect)
        client = trainshed.connect()
        in_child(lambda: client)
        in_child(trainshed.connect)
        use(lambda: client)
    """
    assert script(source).split() == ["ran", "0", "True", "0", "True", "0", "ran"]
