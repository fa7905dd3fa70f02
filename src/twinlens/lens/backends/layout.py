"""Where the examples, positions and features lie among the axes of an array."""

from dataclasses import dataclass

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.components import Shape


@dataclass(frozen=True)
class Layout:
    examples: int
    positions: Shape
    features: Shape
    folded: bool = False
    """The first axis holds examples × positions, and the axes are counted with it unfolded."""
    presumed: bool = False
    """No trial showed which axis holds the features."""

    def arrange(self, x: np.ndarray, examples: int) -> np.ndarray:
        """As one of the layouts that `pooling` expects."""
        if self.folded:
            x = x.reshape(examples, -1, *x.shape[1:])
        count, space = x.shape[self.examples], [x.shape[axis] for axis in self.positions]
        if len(space) > 1:
            return x.transpose(self.examples, *self.features, *self.positions).reshape(
                count, -1, *space
            )
        return x.transpose(self.examples, *self.positions, *self.features).reshape(
            count, *space, -1
        )

    def checked(self, x: np.ndarray, examples: int, name: str) -> np.ndarray:
        """Arranged, once it is seen to have the axes that it had in the trial."""
        if examples == 1 and not self.fits(x):  # squeezed
            x = np.expand_dims(x, self.examples)
        if not self.fits(x):
            raise InputError(f"{name} changes its axes between batches. Leave it out.")
        x = self.arrange(x, examples)
        if len(x) != examples:
            raise InputError(
                f"{name} has {len(x):,} rows for a batch of {examples:,} examples. Return one for "
                "each."
            )
        return x

    def fits(self, x: np.ndarray) -> bool:
        axes = 1 + len(self.positions) + len(self.features)
        return x.ndim == (axes - 1 if self.folded else axes)

    @property
    def peculiarity(self) -> str:
        if self.presumed:
            return f"features presumed on axis {self.features[0]}"
        if self.examples:
            return "examples not on the first axis"
        if len(self.features) > 1 and self.positions:
            return "heads joined"
        if len(self.positions) > 1 and self.features > self.positions:
            return "channels last"
        return "channels first" if len(self.positions) == 1 and self.features == (1,) else ""
