"""What a stack keeps on the device from one step to the next."""

import torch


class State:
    """Each tensor has a row for each model. A recorded graph holds their addresses, so they are
    only ever written in place.
    """

    def __init__(self, models: int, size: int, steps: int, device: torch.device) -> None:
        self.models, self.device = models, device
        self.weights, self.mean, self.square = self.zeros(size), self.zeros(size), self.zeros(size)
        self.halves = self.zeros(size, dtype=torch.float16)  # the weights, as products take them
        self.losses = self.zeros(steps)
        self.step = self.zeros(dtype=torch.int32)  # how many have been made
        self.goal = self.zeros(dtype=torch.int32)  # a model that has made this many stands still
        self.scale = self.zeros()  # of the loss
        self.retries = self.zeros(dtype=torch.int32)  # after an overflow

        # A step sums into these, and leaves them zero.
        self.gradient, self.square_norm, self.loss = self.zeros(size), self.zeros(), self.zeros()

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(self.models, *shape, dtype=dtype, device=self.device)
