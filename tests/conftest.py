import pytest
from hypothesis import settings
from jaxtyping import install_import_hook

from tests.command import TINY, twinlens

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=8, database=None)
settings.load_profile("seeded")

# In these modules, the shapes in the annotations are checked on every call.
install_import_hook(
    [f"twinlens.models.{name}" for name in ("attention", "positions", "embedding", "transformers")],
    "beartype.beartype",
)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished study of four small models. A test that changes it must take a copy."""
    folder = tmp_path_factory.mktemp("tiny") / "run"
    twinlens("study", *TINY, "--out", folder, "--workers", 2)
    return folder
