"""Images for a guest to load, as `docker save` would write them. Small, as loading is slow."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from harness import HOG
from tests.deploy.images import Store

# Without apt-get the Dockerfile installs no compiler.
_UNUSED = ("usr/bin/apt-get", "usr/share/doc", "usr/share/locale", "usr/share/man", "var/cache")
_UNUSED += ("var/lib/apt", "usr/lib/systemd", "usr/lib/x86_64-linux-gnu/gconv")
_PYTHON = ("usr/bin/python3*", "usr/lib/python3*", "usr/share/python-wheels")


class Archives:
    def __init__(self, folder: Path, tree: Path) -> None:
        self._folder = folder
        self._tree = tree
        self._store = Store(folder)
        self._policy = f"--signature-policy={folder}/policy.json"
        self._made: dict[str, Path] = {}

    def server(self) -> Path:
        """`trainshed`: deploy/Dockerfile, on a Debian that has `hog` and no Python."""
        return self._build("trainshed", _UNUSED + _PYTHON)

    def lab(self) -> Path:
        """`trainshed-lab`, which deploy/compose.yaml runs."""
        return self._build("trainshed-lab", _UNUSED, "--target=lab")

    def builder(self) -> Path:
        """`builder`: a Debian that has what the Dockerfile asks apt for, and no package source."""
        container = self._store.buildah("from", self._policy, "--pull=never", "localhost/base")
        script = """
            apt-get update
            apt-get install --yes --no-install-recommends tini
            rm /etc/apt/sources.list
        """
        self._store.buildah("run", "--isolation=chroot", container, "--", "sh", "-ec", script)
        self._finish(container, "builder", (*_PYTHON, "usr/share/locale", "var/lib/apt/lists/*_*"))
        return self._save("builder")

    def base(self) -> Path:
        """`trainshed-base`: what `server` is built on."""
        self.server()
        return self._save("trainshed-base")

    def tree(self) -> Path:
        return Path(shutil.make_archive(str(self._folder / "tree"), "tar", self._tree))

    def of_files(self, name: str, files: dict[str, Path], *entrypoint: str) -> Path:
        """An image with nothing else in it."""
        container = self._store.buildah("from", self._policy, "scratch")
        for path, source in files.items():
            self._store.buildah("add", container, source, path)
        if entrypoint:
            self._store.buildah("config", f"--entrypoint={json.dumps(entrypoint)}", container)
        self._store.buildah("commit", self._policy, "--rm", container, name)
        return self._save(name)

    def _build(self, name: str, unused: Iterable[str], *flags: str) -> Path:
        if name not in self._made:
            container = self._store.buildah("from", self._policy, "--pull=never", "localhost/base")
            self._finish(container, f"{name}-base", unused)
            base = f"--build-arg=BASE=localhost/{name}-base"
            self._store.build(name, self._tree, base, "--build-arg=CUBLAS=", *flags)
            self._made[name] = self._save(name)
        return self._made[name]

    def _finish(self, container: str, name: str, unused: Iterable[str]) -> None:
        """Makes an image of a container, with `hog` and without what is unused."""
        root = Path(self._store.buildah("mount", container))
        for path in [path for pattern in unused for path in root.glob(pattern)]:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        shutil.copy(HOG, root / "usr/bin")
        flags = ("--rm", "--squash", "--format=docker")
        self._store.buildah("commit", self._policy, *flags, container, name)

    def _save(self, name: str) -> Path:
        archive = self._folder / f"{name}.tar"
        self._store.buildah("push", self._policy, name, f"docker-archive:{archive}:{name}:latest")
        return archive
