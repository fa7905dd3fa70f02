"""The Triton kernels. Each serves every model of a stack in one launch.

Each model has `room` slots, one for each token of its batch, of which `used[model]` are filled.
Programs past that point do nothing, so one recorded graph serves batches of any size. An array of
activations has one row for each slot of each model. A pointer to weights or to their gradient is
the first model's, and the next model's lie `size` further on.

Unless a kernel says otherwise, axis 0 of its grid picks a block of columns, axis 1 a block of
slots and axis 2 the model. `dx` is the loss's gradient at `x`, times the loss scale. Offsets are
int32, and `limits` refuses a stack that would overflow them.
"""
