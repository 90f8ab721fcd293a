"""A real PostgreSQL and a real two-worker Ray, both started here on loopback."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
import time

import pytest

from tests.support.fake import fake_model
from tests.tuning.test_tune import CASES, QUICK, noise
from unspool.tuning import tune

INITDB = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)


@pytest.fixture
def postgres():
    if INITDB is None:
        pytest.skip("PostgreSQL is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        control = [os.path.join(os.path.dirname(INITDB), "pg_ctl"), "-D", f"{folder}/data", "-w"]
        common = {"user": user, "cwd": folder, "check": True, "stdout": subprocess.DEVNULL}
        subprocess.run(
            [INITDB, "-D", f"{folder}/data", "-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"], **common
        )
        subprocess.run([*control, "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "start"], **common)
        yield f"postgresql://tester@127.0.0.1:{port}/postgres"
        subprocess.run([*control, "stop"], **common)


def test_a_study_in_postgresql_resumes(postgres, tmp_path):
    first, second = (
        tune(CASES, tmp_path, model=fake_model(), metric=noise, storage=postgres, **QUICK | {"trials": n})
        for n in (8, 12)
    )
    assert second.trials[:8] == first.trials and len(second.trials) == 12 and not list(tmp_path.glob("*.sqlite3"))


def test_ray_spreads_trials_and_survives_losing_a_worker(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps Ray on loopback
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())  # or Ray leaves one in the user's home
    from ray.cluster_utils import Cluster

    def length(text, case):
        (tmp_path / f"worker-{os.getpid()}").touch()
        if len(list(tmp_path.glob("worker-*"))) >= 2 and not (tmp_path / "lost").exists():
            (tmp_path / "lost").touch()
            os._exit(1)
        time.sleep(0.02)  # long enough for the second worker to start
        return len(text)

    small = {"node_ip_address": "127.0.0.1", "object_store_memory": 2**27}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, **small)
        result = tune(
            CASES, tmp_path / "out", model=tiny_gguf, metric=length, ray=cluster.address, **QUICK | {"trials": 48}
        )
    finally:
        cluster.shutdown()
    assert (
        (tmp_path / "lost").exists()
        and len(result.trials) == 48
        and all(trial.state != "failed" for trial in result.trials)
    )
