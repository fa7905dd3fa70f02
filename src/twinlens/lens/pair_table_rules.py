"""Which measures can be taken on a table of distances or inner products, and how exactly."""

from collections.abc import Iterator, Mapping

from twinlens.lens.components import PairTable, Side
from twinlens.lens.requests import Request
from twinlens.lens.subjects import Subject


def pair_tables(subjects: Mapping[str, Subject]) -> dict[Side, PairTable]:
    return {
        Side(name, component): table
        for name, subject in subjects.items()
        for component, table in subject.info.tables.items()
    }


def _through_coordinates(
    request: Request, tables: Mapping[Side, PairTable]
) -> Iterator[tuple[Side, PairTable]]:
    if not request.choice.measure.shortcuts.from_table:
        sides = dict.fromkeys((request.a, request.b))
        yield from ((side, tables[side]) for side in sides if side in tables)


def obstacle(request: Request, tables: Mapping[Side, PairTable]) -> str:
    """Coordinates are known up to a rotation; and from distances, up to a translation too."""
    measure = request.choice.measure
    for side, table in _through_coordinates(request, tables):
        if "rotation" not in measure.invariant_to or measure.shortcuts.needs_features(
            request.choice.values
        ):
            return f"{side} is a table, and this measure needs the features themselves"
        if table.kind == "distances" and "translation" not in measure.invariant_to:
            return f"{side} is distances, which do not give the angles that this measure needs"
    return ""


def caveat(request: Request, tables: Mapping[Side, PairTable]) -> str:
    return "; ".join(
        filter(None, (table.caveat for _, table in _through_coordinates(request, tables)))
    )
