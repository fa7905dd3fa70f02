"""The table of shares, in the user's own names."""

import math
import re

import pandas as pd

from twinlens.lens.attribution.sample import Sample, share_of
from twinlens.lens.attribution.shares import Estimates

COLUMNS = ["module", "kind", "component", "share", "low", "high", "confirmed", "keep"]
BLOCK = "block"
"""The `kind` of a row that is all that lies between two layers."""
_IN_A_LIST = re.compile(r"(?P<list>(?:.*?\.)??)(?P<number>\d+)(?:\.(?P<rest>.+))?")


def table_of(found: Estimates, sample: Sample, *, every_layer: bool) -> pd.DataFrame:
    """In forward order, with each block before its matrices. Unless `every_layer` is compared,
    several modules may lie between two layers, so a block then keeps its component's name."""
    rows = []
    for component, part in found.blocks.items():
        inside = [name for name in found.matrices if found.places[name] == component]
        module = _block_module(component, found, inside) if every_layer else component
        rows.append((module, BLOCK, component, *share_of(part, found.whole, sample)))
        for name in inside:
            share = share_of(found.matrices[name], found.whole, sample)
            rows.append((name, _kind(name), component, *share))
    return pd.DataFrame(rows, columns=COLUMNS[:-2]).assign(confirmed=math.nan, keep="")


def _block_module(component: str, found: Estimates, matrices: list[str]) -> str:
    """transformers numbers its hidden states, and a user knows the block that gives one."""
    if "hidden." not in component:
        return component
    paths = [_IN_A_LIST.fullmatch(path) for path in matrices or [found.modules.get(component, "")]]
    blocks = {path["list"] + path["number"] for path in paths if path}
    return blocks.pop() if len(blocks) == 1 else component


def after_their_blocks(table: pd.DataFrame, found: Estimates) -> dict[str, str]:
    """For each component that is not its block's own output, the module in between. A last hidden
    state has been through the final norm."""
    blocks = table[(table["kind"] == BLOCK) & (table["module"] != table["component"])]
    last = {name: found.modules.get(name, "") for name in blocks["component"]}
    return {
        name: last[name]
        for name, block in zip(blocks["component"], blocks["module"], strict=True)
        if last[name] and not f"{last[name]}.".startswith(f"{block}.")
    }


def _kind(path: str) -> str:
    """What is left of a path after its block, such as `mlp.down_proj`."""
    in_a_list = _IN_A_LIST.fullmatch(path)
    return in_a_list["rest"] or path if in_a_list else path.rpartition(".")[2]
