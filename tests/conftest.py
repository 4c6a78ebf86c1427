import gc
import os
import signal

# Before any import: no test may reach for a cloud's metadata server or use real credentials.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    PJRT_DEVICE="CPU",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v4-8",
    OMP_NUM_THREADS="1",
    # No DNS queries. torch looks up the name of each rank's loopback address, and a lost answer costs it 5 seconds.
    RES_OPTIONS="attempts:0",
)

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.servers"]

# A fork that collected what earlier tests left behind could wait for ever on threads that it lacks.
os.register_at_fork(after_in_child=gc.freeze)

# A shell starts a background job with Ctrl-C ignored, and the processes of tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    # All workers must collect the same names, and the bytes of a gzip, zip or tar hold the time of their making.
    return argname if isinstance(val, bytes) else None


def pytest_collection_finish():
    # Half a million imported objects would otherwise be walked again and again, and copied after each fork.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_seed_from_another_test():
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
