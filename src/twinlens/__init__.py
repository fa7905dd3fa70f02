"""Do networks that look alike inside also behave alike?

What `__all__` names is public, and keeps working from one release to the next. Everything in a
submodule is private. Each name is imported on first use, so that `import twinlens` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from twinlens.errors import InputError, ScoreWarning

if TYPE_CHECKING:
    from twinlens.api.attention_plot import plot_attention
    from twinlens.api.capturing import capture, subject
    from twinlens.api.check_result import Check
    from twinlens.api.checking import check
    from twinlens.api.checks_result import Checks
    from twinlens.api.comparing import compare
    from twinlens.api.comparison import Comparison
    from twinlens.api.linking import link
    from twinlens.api.loading import load
    from twinlens.api.recording import record
    from twinlens.api.scoring import score
    from twinlens.api.stored_run import Run
    from twinlens.lab.tasks.interface import Task
    from twinlens.lens.backends.base import Backend, ModelInfo
    from twinlens.lens.measures.registry import measure
    from twinlens.lens.stats.mantel import Link

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "Check",
    "Checks",
    "Comparison",
    "InputError",
    "Link",
    "ModelInfo",
    "Run",
    "ScoreWarning",
    "Task",
    "capture",
    "check",
    "compare",
    "link",
    "load",
    "measure",
    "plot_attention",
    "record",
    "score",
    "subject",
]

_HOMES = {
    "Backend": "lens.backends.base",
    "Check": "api.check_result",
    "Checks": "api.checks_result",
    "Comparison": "api.comparison",
    "Link": "lens.stats.mantel",
    "ModelInfo": "lens.backends.base",
    "Run": "api.stored_run",
    "Task": "lab.tasks.interface",
    "capture": "api.capturing",
    "check": "api.checking",
    "compare": "api.comparing",
    "link": "api.linking",
    "load": "api.loading",
    "measure": "lens.measures.registry",
    "plot_attention": "api.attention_plot",
    "record": "api.recording",
    "score": "api.scoring",
    "subject": "api.capturing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'twinlens' has no attribute {name!r}")
    return getattr(import_module(f"twinlens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
