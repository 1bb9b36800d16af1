import shutil

import pytest

from docker_host import DockerHost
from image_archives import Archives


@pytest.fixture(scope="session")
def archives(tmp_path_factory, tree):
    folder = tmp_path_factory.mktemp("archives")
    yield Archives(folder, tree)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def _docker_host(tmp_path_factory, archives):
    image = archives.server()
    host = DockerHost(tmp_path_factory.mktemp("docker"))
    try:
        host.wait_for_boot()
        host.load(image)
        yield host
    finally:
        host.close()


@pytest.fixture
def docker(_docker_host):
    """A guest whose Docker has the image `trainshed`, and no container or volume."""
    yield _docker_host
    _docker_host.clear()
