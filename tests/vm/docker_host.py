"""Docker's own engine in a guest, with Compose."""

import json
from pathlib import Path

from container_host import ContainerHost
from harness import ROOT, Json, dev

PORT = 7411


class DockerHost(ContainerHost):
    """The test reaches what a container publishes on PORT at `address_of(PORT)`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, inward=[PORT])

    def wait_for_boot(self) -> None:
        super().wait_for_boot()
        # On its own Docker would start containerd too, and give it only 15 s.
        self.start("containerd")
        self.wait_until("test -S /run/containerd/containerd.sock")
        self.start("dockerd", "--containerd=/run/containerd/containerd.sock")
        self.wait_until("test -S /run/docker.sock && docker version")
        compose = Path(dev("exec", "deploy", "sh", "-c", "command -v docker-compose"))
        self.install(compose, "/usr/local/lib/docker/cli-plugins/docker-compose")
        self.install(ROOT / "deploy/compose.yaml", "/deploy/compose.yaml")

    def load(self, archive: Path) -> None:
        self.pipe(archive, "docker load")

    def inspect(self, container: str) -> Json:
        [found] = json.loads(self.run(f"docker container inspect {container}"))
        return found

    def wait_healthy(self, container: str) -> None:
        """Waits for Docker's first verdict from the image's health check."""
        health = f"docker inspect --format '{{{{.State.Health.Status}}}}' {container}"
        self.wait_until(f'[ "$({health})" != starting ]')
        state = self.inspect(container)["State"]
        assert state["Health"]["Status"] == "healthy", (state, self.run(f"docker logs {container}"))

    def clear(self) -> None:
        """Prints every container's log, and removes all containers and volumes."""
        print(self.run("docker ps --all --quiet | xargs -rn 1 docker logs --tail 50"))
        self.run("""
            docker ps --all --quiet | xargs -r docker rm --force
            docker volume prune --all --force
        """)
