"""How large a model is, known without JAX unless it is a user's own."""

from twinlens.lab.models.blueprint import RECURRENT, Blueprint, UserNetwork


def parameters(plan: Blueprint) -> int:
    """How many weights it has."""
    if isinstance(plan.maker, UserNetwork):
        from twinlens.lab.models.families import weight_count

        return weight_count(plan)
    d, vocabulary = plan.width, plan.vocabulary
    readout = 0 if plan.tied_embeddings else vocabulary * d
    if plan.family in RECURRENT:
        gates = 4 if plan.family == "lstm" else 1
        return vocabulary * d + plan.layers * gates * d * (2 * d + 1) + 2 * d + readout
    attention, norm = 4 * d * (d + 1), 2 * d
    block = attention + plan.mlp_ratio * d * (2 * d + 1) + d + 2 * norm
    embedding = d * (vocabulary + plan.max_length * (plan.positions == "learned"))
    stack = embedding + plan.layers * block + norm * (plan.norm == "before")
    if plan.family == "encoder_decoder":
        return 2 * stack + plan.layers * (attention + norm) + readout
    return stack + readout


def token_cost(plan: Blueprint) -> int:
    """In weights. It only orders the work and weighs progress."""
    return parameters(plan) + 40_000  # what even a tiny model spends
