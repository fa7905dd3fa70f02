"""A training step for the paper's decoder, written as Triton kernels for an NVIDIA card.

It is fast for four reasons. The examples and each seed's order of them stay on the card, so the
host only replays a CUDA graph. A batch lies end to end with no padding between its examples.
Residual sums and layer norms are fused into the products beside them. And each width has a stream
of its own, so narrow models fill the gaps that wide ones leave.

The factors of each product are float16, with a loss scale: a step that overflows is tried again at
half the scale. Weights, sums and the residual stream are float32. Gradients are summed by atomic
adds, in no fixed order, so two runs differ in their last digits.

`limits` and `card` say whether it can be used, and `stack` trains. `schedule` is one whole step,
launch by launch, and is the place to start reading. With TRITON_INTERPRET=1 it runs on the CPU.
"""
