import textwrap

import pytest
from two_hosts import Person, TwoHosts

from team import running


@pytest.fixture
def hosts(tmp_path, descendants):
    with running(TwoHosts(tmp_path), descendants) as hosts:
        yield hosts


@pytest.fixture(params=["cli", "python"])
def ann(request, tmp_path):
    """Runs a test once with each client. She has not logged in yet."""
    person = Person(tmp_path / "ann", request.param)
    yield person
    person.close_clients()
    assert not person.home.exists(), "a private server was started"
    assert not person.sanitizer_reports()


@pytest.fixture(params=["cli", "python"])
def me(request, shed):
    """The user of `shed`, once with each client."""
    return Person.sharing(shed, request.param)


@pytest.fixture
def script(shed):
    """Runs Python source as the user of `shed`, and returns what it prints."""
    person = Person.sharing(shed, "script")
    return lambda source, *words: person.cli(textwrap.dedent(source), *words).stdout.decode()
