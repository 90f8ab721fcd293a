import pytest

from tests.kernels import support


def pytest_generate_tests(metafunc):
    if "run" in metafunc.fixturenames:
        option = metafunc.config.getoption
        builds = support.BUILDS if option("--full") else option("--build")
        compiled_once = [pytest.param(build, marks=pytest.mark.xdist_group(build)) for build in builds]
        metafunc.parametrize("run", ["installed", *compiled_once], indirect=True, scope="session")


@pytest.fixture(scope="session")
def run(request):
    """Runs a graph on so many threads, and returns how many nodes the kernels took."""
    if request.param == "installed":
        return support.run_in_ggml
    return support.runner(request.param, request.config.cache.mkdir(f"runner-{request.param}"))


@pytest.fixture
def graph():
    with support.new_graph() as graph:
        yield graph
