"""Every measure, each beside its declaration. Importing a family's module registers it."""

# Listed in this order by `twinlens measures` and in the docs.
from twinlens.lens.measures import (  # noqa: F401  # isort: skip
    linear_cka,
    procrustes,
    cca,
    neurons,
    spread,
    geometry,
    neighbours,
    prediction,
    behaviour,
    roles,
)
