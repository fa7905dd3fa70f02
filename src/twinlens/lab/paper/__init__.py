"""What belongs to Friedman et al. (2023): their claims, and their look inside a Dyck model."""

from twinlens.lab.tasks.dyck.task import NAME
from twinlens.lab.tasks.outline import Outline


def applies_to(outline: Outline) -> bool:
    return outline.name == NAME
