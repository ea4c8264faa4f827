import os
import signal
import time

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 3)
# Accelerators multiply with fewer digits by default. test_device.py tests at that default.
jax.config.update("jax_default_matmul_precision", "highest")
os.environ["MPLBACKEND"] = "agg"
# The hub's client overflows on a timeout of more than 24 days, which is how some set-ups say "for ever".
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs would ignore Ctrl-C

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=12,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup():
    if time.time() > float(os.environ.get("JAXNET_TESTS_DEADLINE", "inf")):
        pytest.skip("JAXNET_TESTS_DEADLINE has passed")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
