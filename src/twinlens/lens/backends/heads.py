"""What a class of transformers says of its head, in PyTorch or in an export's config."""

from twinlens.lens.components import Outputs


def declared_outputs(kind: str, problem_type: str | None, labels: int) -> tuple[Outputs, bool]:
    """What the outputs of a class of transformers are, and whether they are multi-label. It takes
    them so itself, to choose a loss."""
    if not kind.endswith("Classification") or "Token" in kind:
        return "scores", False
    problem = problem_type or ("regression" if labels == 1 else None)
    return (
        "values" if problem == "regression" else "scores",
        problem == "multi_label_classification",
    )
