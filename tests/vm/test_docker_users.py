"""Under Docker's own engine, one user's job reaches nothing of another's or of the server's."""

from container_host import MARKS
from test_docker import documented, log_in, run_server

pytestmark = MARKS

STATE = "/var/lib/trainshed/state"
SECRETS = [f"{STATE}/{name}" for name in ("tls/key.pem", "store/CURRENT", "server.sock", "logs/1")]


def shell(user, script):
    return user.cli("run", "--", "sh", "-c", script).stdout.decode().split()


def readable(paths):
    return f"for path in {' '.join(paths)}; do test -r $path && echo $path; done; :"


def check_apart(docker, as_root, ann, bob, *operators):
    """`as_root` goes before a command, to run it in the server's container."""
    files = '"$HOME/file" "$TRAINSHED_CHECKPOINT_DIR/file" /tmp/anns /dev/shm/anns'
    script = f"touch {files}; echo {files} /proc/$$/environ $$; sleep 1000"
    job = ann.submit("--memory=32M", "--", "sh", "-ec", script)
    *anns, pid = ann.wait_for_output(job, "\n").decode().split()
    others = [*SECRETS, *operators]
    docker.run(f"{as_root} ls -d {' '.join(others)}")
    script = f"{readable(anns + others)}; kill -0 {pid} && echo signals; id -un"
    assert shell(ann, script) == [*anns, "signals", "ann"]
    assert shell(bob, script) == ["bob"]
    ann.cli("cancel", job)


def add_users(docker, folder, command):
    return [log_in(docker, folder / name, command.replace("ann", name)) for name in ("ann", "bob")]


def test_docker_run_keeps_users_apart_and_a_backup_keeps_their_accounts(docker, tmp_path):
    run_server(docker)
    ann, bob = add_users(docker, tmp_path, documented("user add"))
    check_apart(docker, "docker exec trainshed", ann, bob)
    [number] = shell(bob, 'umask 077; echo kept >"$HOME/file"; id -u')

    docker.run(documented("docker stop"))
    docker.run(documented(">trainshed.tar.gz"))
    docker.run("docker rm trainshed; docker volume rm trainshed")
    docker.run(documented("<trainshed.tar.gz"))
    run = documented("--detach --name").replace("--volume trainshed:", "--volume restored:")
    docker.run(run.replace("--detach", "--pid host --group-add 4242 --detach"))
    docker.wait_healthy("trainshed")
    assert shell(bob, 'id -G; cat "$HOME/file"') == [number, "4242", "kept"]
    check_apart(docker, "docker exec trainshed", ann, bob)


def test_compose_keeps_users_apart_and_out_of_the_operators_notebooks(docker, archives, tmp_path):
    docker.load(archives.lab())
    settings = "COMPOSE_PROFILES=cpu MEMORY=1g BIND=0.0.0.0 ADVERTISE=127.0.0.1"
    docker.write("/deploy/.env", settings.replace(" ", "\n"))
    docker.run("cd /deploy; " + documented("compose up").replace("--build", "--no-build"))
    in_lab = "cd /deploy; docker compose exec lab"
    docker.run(f"{in_lab} sh -c 'echo cells >notebook; touch ~/file'")
    said = docker.run(f"{in_lab} trainshed run -- sh -c 'cat notebook; id -un' 2>/dev/null")
    assert said.split() == ["cells", "trainshed"]

    ann, bob = add_users(docker, tmp_path, f"{in_lab} trainshed user add ann")
    operators = ("/work/notebook", "/var/lib/trainshed/home/file")
    check_apart(docker, "cd /deploy; docker compose exec cpu", ann, bob, *operators)
