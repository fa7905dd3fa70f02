"""Everything that can be wrong with a study before its work starts."""

from collections.abc import Mapping
from typing import Any

from twinlens.errors import InputError, joined, unknown
from twinlens.lab.analysis.plan import every_choice, only_ranked
from twinlens.lab.models.blueprint import UserNetwork
from twinlens.lab.runner.estimates import resources
from twinlens.lab.runner.machine import gpus
from twinlens.lab.study import data
from twinlens.lab.study.config import Config, by_condition
from twinlens.lab.study.folder import OURS, RunFolder
from twinlens.lab.study.growth import architectures, check_growth
from twinlens.lab.study.study_file import to_store
from twinlens.lens.declarations import declarations
from twinlens.support.manifest import earlier_results
from twinlens.support.sizes import memory_budget


def check(folder: RunFolder) -> tuple[dict[str, Any], data.Splits]:
    """Gives the manifest and the splits, and writes nothing."""
    config = folder.config
    choices = every_choice(config.analysis)
    memory_budget(config.analysis.memory)
    earlier = earlier_results(folder.path, "study", OURS) or {}
    if earlier:
        check_growth(folder.path, earlier, config)
    networks, network_warnings = _check_networks(config, earlier.get("networks", {}))
    _check_components(config)
    resources.check_disk(folder)

    splits = data.prepare(config.task, folder.read_split if earlier else None, earlier.get("files"))
    warnings, members = list(splits.warnings), config.members.values()
    facts = config.task.facts(splits.sentences, [member.plan for member in members])
    warnings += network_warnings
    if "tf32" in {m.recipe.products for m in members} and not (gpus() or config.slurm.gpus):
        warnings.append("Only a GPU has tf32, so here training.products = 'tf32' is float32.")
    if len(config.models.seeds) == 1 and any(member.steps for member in members):
        warnings.append(
            "With one seed there is nothing to compare within a condition, so most figures are "
            "left out. Accuracy is still reported. Add seeds to models.seeds to compare them."
        )
    manifest = {
        **to_store(config),
        "finished": False,
        "tables": earlier.get("tables", []),
        "last_finished": earlier.get("last_finished"),
        "architectures": earlier.get("architectures", {}) | architectures(config),
        "files": splits.files,
        **facts,
        "networks": networks,
        "measures": declarations(choices),
        "only_ranked": [choice.label for choice in only_ranked(config.analysis)],
        "likeness_sample": config.similarity_sample,
        "warnings": warnings,
        "environments": earlier.get("environments", []),
        "engines": earlier.get("engines", []),
    }
    return manifest, splits


def _check_networks(
    config: Config, before: Mapping[str, list[float]]
) -> tuple[dict[str, list[float]], list[str]]:
    """A few scores of each condition that is a user's network, for `run.json`; and warnings."""
    scores, warnings = dict(before), []
    for first, *_ in by_condition(list(config.members.values())):
        if not isinstance(maker := first.plan.maker, UserNetwork):
            continue
        from twinlens.lab.models import custom

        now = custom.checked(maker.path, custom.adapted(maker, first.plan, 0), first.plan)
        if not custom.alike(scores.setdefault(first.condition, now), now):
            raise InputError(
                f"The folder holds a different study: {maker.path} no longer computes what it did "
                "when that began. Restore its code, or use another folder."
            )
        if unused := dict(maker.offered).keys() - custom.settings_taken(maker).keys():
            warnings.append(f"{maker.path} takes no {joined(sorted(unused))}, so is built without.")
    return scores, list(dict.fromkeys(warnings))


def _check_components(config: Config) -> None:
    """The usual stitches are simply left out where a model lacks them."""
    usual = ["layer2.key", "layer2.query", "layer2.mlp_out", "final"]
    analysis = config.analysis
    wanted = {
        "components": [] if isinstance(analysis.components, str) else analysis.components,
        "stitched": [name for name in analysis.stitched if name not in usual],
    }
    if any(wanted.values()):
        from twinlens.lab.analysis.network import layer_widths

        plans = {member.plan for member in config.members.values()}
        known = {name for plan in plans for name in layer_widths(plan)}
        for setting, names in wanted.items():
            if absent := sorted(set(names) - known):
                raise unknown(f"component in analysis.{setting}:", absent[0], sorted(known))
