"""A volume that user 1000 has served, as the release's image did, opens whole under root."""

import pytest
from test_upgrade import released  # noqa: F401

from container_team import ContainerTeam, within_reach
from harness import BIN, causes
from team import running

pytestmark = [pytest.mark.release_only, pytest.mark.timeout(3600)]

RESUMES = """
    cd "$TRAINSHED_CHECKPOINT_DIR"
    if [ -e saved ]; then id -un; echo again >>saved; cat saved "$HOME/deep/file"; exit; fi
    mkdir "$HOME/deep"; ln -s /mnt/volume/state/tls/key.pem /mnt/volume/state/tls "$HOME/deep"
    umask 077; echo home >"$HOME/deep/file"; echo step >saved
    chmod 777 "$HOME" "$TRAINSHED_OUTPUT_DIR/.."
    echo saved; sleep 1000
"""


@pytest.mark.parametrize("old", ["present", pytest.param("released", marks=pytest.mark.full)])
def test_a_volume_of_one_account_opens_whole_and_ends_up_private(
    request, tmp_path, descendants, old
):
    programs = BIN if old == "present" else request.getfixturevalue("released")
    with running(ContainerTeam(tmp_path), descendants) as box:
        box.replace(descendants, programs, box.AS_OPERATOR)
        box.env["TRAINSHED_USERS_TRUST_EACH_OTHER"] = "yes"
        box.listen("--tls=on", "--max-running=2")
        # Such a server ignored --account.
        ann, ben, eve = box.user("ann"), box.user("ben", "--account=trainshed"), box.user("eve")
        ann.program = ben.program = programs / "trainshed"
        ended = ben.submit("--", "sh", "-c", 'echo model >"$TRAINSHED_OUTPUT_DIR/model"; echo log')
        ben.wait(ended)
        anns = ann.submit("--memory=32M", "--", "sh", "-ec", RESUMES)
        operators = box.submit("--memory=32M", "--", "sh", "-ec", RESUMES)
        ann.wait_for_output(anns, "saved")
        box.wait_for_output(operators, "saved")
        queued = ben.submit("--", "id", "-un")
        assert ben.status(queued)["state"] == "queued"

        box.replace(descendants)
        ann.program = ben.program = BIN / "trainshed"
        del box.env["TRAINSHED_USERS_TRUST_EACH_OTHER"]
        box.listen("--tls=on")
        for user, job, name in ((ann, anns, "ann"), (box, operators, "trainshed")):
            assert causes(user.wait(job)) == ["worker_lost", "none"]
            log = user.logs(job).stdout.decode().split()
            assert log == ["saved", name, "step", "again", "home"]
        ben.wait(queued)
        assert (ben.logs(queued).stdout, ben.logs(ended).stdout) == (b"ben\n", b"log\n")
        ben.cli("fetch", ended, "out")
        assert (ben.workdir / "out/model").read_text() == "model\n"

        # The worker that delivered the lost attempt was not root, and no link was followed.
        assert {path.lstat().st_uid for path in (box.home / "jobs" / anns).rglob("*")} == {50001}
        assert {path.stat().st_uid for path in (box.home / "tls").iterdir()} == {0}
        assert within_reach(box, eve) == ["/mnt/volume/state/workers/server.sock"]
