import fcntl
import os
from importlib import import_module

import pytest
from hypothesis import settings
from jaxtyping import install_import_hook

from tests.command import TINY, twinlens

# The tests' models are so small that optimising their programs takes longer than running them.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # pytest uses the cores

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=8, database=None)
settings.load_profile("seeded")

# In these modules, the shapes in the annotations are checked on every call.
install_import_hook(
    [
        f"twinlens.lab.models.{name}"
        for name in ("attention", "positions", "embedding", "transformers")
    ],
    "beartype.beartype",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"tiny_run", "browser"} & set(item.fixturenames):
            item.add_marker(pytest.mark.heavy)


@pytest.fixture(scope="session", autouse=True)
def shared(tmp_path_factory, worker_id):
    """A folder that all of pytest's workers see. The studies keep their compiled programs in it."""
    own = tmp_path_factory.getbasetemp()
    folder = own if worker_id == "master" else own.parent
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    import_module("jax")  # it reads these when imported, and this process is to do without them
    os.environ.update(cache)
    return folder


@pytest.fixture(scope="session")
def tiny_run(shared):
    """A finished study of four small models. A test that changes it must take a copy."""
    with (shared / "tiny.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "tiny" / "report.html").exists():
            twinlens("study", *TINY, "--out", shared / "tiny", "--workers", 2)
    return shared / "tiny"
