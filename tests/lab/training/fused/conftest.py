import multiprocessing
import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest


@pytest.fixture(scope="session")
def process_with():
    """Triton reads its settings when imported, so each way of running it needs its own process."""

    @contextmanager
    def start(**environment):
        with patch.dict(os.environ, environment, JAX_PLATFORMS="cpu"):
            pool = multiprocessing.get_context("spawn").Pool(1)
        with pool:
            yield lambda function, *arguments: pool.apply_async(function, arguments).get(600)

    return start
