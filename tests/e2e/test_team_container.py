"""In the image, the server makes each user a Unix account, and the operator has the image's."""

import subprocess

import pytest

from container_team import ContainerTeam, within_reach
from harness import TIMEOUT
from team import running

pytestmark = pytest.mark.release_only


@pytest.fixture
def box(tmp_path, descendants):
    with running(ContainerTeam(tmp_path), descendants) as team:
        team.listen("--tls=on")
        yield team


def shell(user, script):
    return user.cli("run", "--", "sh", "-ec", script).stdout.decode().split()


def serve(box, *flags):
    """Runs a root server in the foreground, as the image does, until it gives up."""
    command = [*box.inside, "/mnt/tree/bin/trainshed-server", *flags]
    return subprocess.run(command, env=box.env, capture_output=True, timeout=TIMEOUT, check=False)


def test_each_user_gets_an_account_with_the_containers_groups(box):
    script = 'id -un; id -u; id -G; echo "$USER" "$HOME"; getent passwd "$USER" | cut -d: -f6'
    # The image has the number 50002, and the names backup and root.
    for name, account, number in (
        ("ann", "ann", "50001"),
        ("backup", "backup-50003", "50003"),
        ("root", "root-50004", "50004"),
    ):
        home = f"/mnt/volume/state/homes/{name}"
        assert shell(box.user(name), script) == [
            *(account, number, number, str(box.ADDED_GID), account, home, home)
        ]
    assert shell(box.user("carl", "--account=nfs"), 'id -u; echo "$HOME"') == [
        *("50002", "/mnt/volume/state/homes/carl")
    ]


def test_no_user_gets_roots_account_the_operators_or_anothers(box):
    box.user("ann")
    for words, complaint in (
        (["ben", "--account=root"], "is root or in its group"),
        (["ben", "--account=trainshed"], "'trainshed' is the operator's"),
        (["ben", "--account=missing"], "there is no Unix account 'missing'"),
        (["ben", "--account=ann"], "ann and ben would share the Unix account 'ann'"),
        (["trainshed"], "trainshed is the operator"),
    ):
        assert complaint in box.cli("user", "add", *words, check=False).stderr.decode()
    assert [user["name"] for user in box.json("user", "list")] == ["ann"]


def test_the_operator_has_the_socket_and_the_images_account_but_not_the_keys(box):
    script = """
        id -u; id -G; cd /mnt/volume/state
        for path in server.sock tls/key.pem store/CURRENT; do test -r $path && echo $path; done; :
    """
    assert shell(box, script) == ["1000", "1000", str(box.ADDED_GID), "server.sock"]
    assert box.status("1")["owner"] == "trainshed"


def test_a_job_reaches_nothing_of_another_users_the_operators_or_the_servers(box):
    ann, ben = box.user("ann"), box.user("ben")
    shell(box, 'echo x >"$HOME/file"')
    temporary = ["/tmp/anns", "/var/tmp/anns", "/dev/shm/anns"]
    script = f"""
        touch "$HOME/file" "$TRAINSHED_CHECKPOINT_DIR/file" {" ".join(temporary)}
        echo $$; sleep 1000
    """
    job = ann.submit("--", "sh", "-ec", script)
    pid = int(ann.wait_for_output(job, "\n").split()[-1])
    others = [*temporary, f"/proc/{pid}/environ"]
    # Workers' credentials guard that socket.
    assert within_reach(box, ben, *others) == ["/mnt/volume/state/workers/server.sock"]
    assert {*others, "/mnt/volume/state/homes/ann/file"} <= set(within_reach(box, ann, *others))
    signal = f"kill -0 {pid} && echo may; :"
    assert (shell(ben, signal), shell(ann, signal)) == ([], ["may"])


def test_an_account_outlasts_the_container_and_its_number_is_not_given_again(box, descendants):
    zoe, ann = box.user("zoe"), box.user("ann")
    shell(zoe, 'umask 077; echo kept >"$HOME/file"')
    ann.cli("run", "--", "true")
    box.cli("user", "revoke", "ann")
    box.replace(descendants)
    box.listen("--tls=on")
    assert shell(zoe, 'id -un; id -u; cat "$HOME/file"') == ["zoe", "50001", "kept"]
    assert shell(box.user("ben"), "id -u") == ["50004"]
    assert shell(box.user("ann"), "id -u") == ["50003"]


def test_a_damaged_list_of_accounts_is_reported_and_can_be_made_anew(box, descendants):
    zoe, ann = box.user("zoe"), box.user("ann")
    shell(zoe, 'umask 077; echo kept >"$HOME/file"')
    box.replace(descendants)
    for text in ("zoe 0\n", "ann 50001\nzoe 50001\n"):
        (box.home / "accounts").write_text(text)
        refused = box.cli("server", "start", check=False)
        assert b"is not a user and a number of their own" in refused.stderr
    (box.home / "accounts").unlink()
    box.listen("--tls=on")
    assert shell(ann, "id -u; test ! -r /mnt/volume/state/homes/zoe/file") == ["50001"]
    assert shell(zoe, 'id -u; cat "$HOME/file"') == ["50003", "kept"]


def test_with_a_read_only_passwd_users_are_still_kept_apart(box):
    subprocess.run([*box.inside, "mount", "-o", "remount,bind,ro", "/etc/passwd"], check=True)
    assert shell(box.user("ann"), 'id -u; touch "$HOME/file"') == ["50001"]
    assert "the account of ann has no name" in box.server_log()


def test_without_the_capabilities_it_says_which_it_needs(box, descendants):
    box.replace(descendants, user=("setpriv", "--bounding-set=-setuid"))
    assert b"needs the capabilities CHOWN," in box.cli("server", "start", check=False).stderr
    box.replace(descendants)


def test_with_kubernetes_as_its_executor_it_gives_up_root(tmp_path, descendants):
    with running(ContainerTeam(tmp_path), descendants) as box:
        box.env.pop("KUBERNETES_SERVICE_HOST", None)
        # With no cluster named it stops, but only after it has made its store.
        refused = serve(box, "--executor=kubernetes", "--listen=127.0.0.1:0")
        assert b"--kube-" in refused.stderr
        assert (box.home / "store").stat().st_uid == 1000


def test_a_server_that_is_not_root_makes_no_accounts_and_admits_one_user(box, descendants):
    box.replace(descendants, user=box.AS_OPERATOR)
    subprocess.run(["chown", "-R", "1000:1000", box.volume], check=True)
    box.listen()
    assert shell(box.user("ann"), "id -u") == ["1000"]
    assert b"in Docker, without --user" in box.cli("user", "add", "ben", check=False).stderr

    # Root leaves alone a state folder that is being served.
    assert b"a server is already running" in serve(box).stderr
    assert {path.lstat().st_uid for path in (box.home, *box.home.iterdir())} == {1000}
