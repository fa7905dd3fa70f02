"""Linear centred kernel alignment. Xc is X with each column centred."""

from functools import partial

from twinlens.lens.declarations import Shortcuts
from twinlens.lens.measures.registry import SHAPE, measure
from twinlens.lens.stats.devices import Array
from twinlens.lens.stats.hsic import Hsic

_alignment = partial(measure, needs="kernels", symmetric=True, invariant_to=SHAPE)


@_alignment(range=(0, 1), source="Kornblith et al. 2019")
def cka(hsic: Hsic) -> Array:
    """Linear CKA: ‖XcᵀYc‖² / (‖XcᵀXc‖ ‖YcᵀYc‖).

    It weighs each direction by its variance, and tends to 1 when features outnumber rows.
    """
    return hsic.xy / (hsic.xx**0.5 * hsic.yy**0.5)


@_alignment(
    range=(-1, 1),
    source="Song et al. 2012; Kornblith et al. 2019",
    shortcuts=Shortcuts(unbiased=True),
)
def cka_debiased(hsic: Hsic) -> Array:
    """CKA with the unbiased HSIC, so unrelated layers score about 0 however wide they are.

    Pairs of rows from one group do not count. Undefined below four groups, and where all the
    variance comes from one group.
    """
    return cka(hsic)
