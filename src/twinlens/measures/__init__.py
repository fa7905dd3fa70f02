"""Every measure, each beside its declaration. Importing a family's module registers it."""

# Listed in this order by `twinlens measures` and in the docs.
from twinlens.measures import (  # isort: skip
    cka,
    shape,
    cca,
    neurons,
    spread,
    geometry,
    neighbours,
    behaviour,
    roles,
)

__all__ = [
    "behaviour",
    "cca",
    "cka",
    "geometry",
    "neighbours",
    "neurons",
    "roles",
    "shape",
    "spread",
]
