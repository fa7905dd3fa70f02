"""Exporting small real models to ONNX, and reading a check of them."""

import copy
import warnings

import torch

from tests.lens.check.models import blocks_of

TOKENS = {
    "input_ids": torch.tensor([[2, 7, 9, 3, 0], [2, 8, 11, 12, 3]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 0], [1, 1, 1, 1, 1]]),
}
IMAGES = torch.randn(12, 3, 8, 8, generator=torch.Generator().manual_seed(0))
PIXELS = {"pixel_values": IMAGES[:2]}


class Wrapper(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def traced(path, module, example, outputs, axes=None, **options):
    """By default the batch's size is free, and so is the length of a sequence of integers."""
    free = {
        name: {0: "batch"} if x.is_floating_point() else {0: "batch", 1: f"length of {name}"}
        for name, x in example.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=outputs,
            dynamic_axes=free if axes is None else free | axes,
            dynamo=False,
            **options,
        )
    return path


def exported(path, model, output, example=TOKENS, **options):
    """A model of transformers, with one of its outputs."""
    no_cache = {"use_cache": False} if model.can_generate() else {}

    def call(model, *inputs):
        return model(**dict(zip(example, inputs, strict=True)), **no_cache)[output]

    return traced(path, Wrapper(model, call), example, [output], **options)


def broken(model, block):
    model = copy.deepcopy(model)
    for weights in blocks_of(model)[block].parameters():
        if weights.ndim == 2:
            weights.data = weights.data.flip(0)
    return model


def errors(check):
    """The relative error of each layer, all of which must be paired with their namesakes."""
    rows = check.table.query("measure == 'relative_error'")
    assert list(rows["component_a"]) == list(rows["component_b"])
    return dict(zip(rows["component_a"], rows["value"], strict=True))


def hidden(count):
    return [f"hidden.{number}" for number in range(count)]
