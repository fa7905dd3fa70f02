"""What belongs to Friedman et al. (2023): their claims, and their look inside a Dyck model."""

from twinlens.lab.tasks.dyck.accuracy import MIN_DISTANCE
from twinlens.lab.tasks.dyck.task import NAME
from twinlens.lab.tasks.outline import Outline

TASK_IN_WORDS = "predicting closing brackets"
WHAT_IS_COUNTED = (
    f"Accuracy counts only closing brackets at least {MIN_DISTANCE} positions from their opener, "
    "while agreement counts them all."
)


def applies_to(outline: Outline) -> bool:
    return outline.name == NAME
