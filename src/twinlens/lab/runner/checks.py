"""Everything that can be wrong with a study before its work starts."""

import hashlib
import inspect
from typing import Any

from twinlens.errors import unknown
from twinlens.lab.analysis.plan import every_choice, only_ranked
from twinlens.lab.models.blueprint import Blueprint, UserNetwork
from twinlens.lab.runner.estimates import resources
from twinlens.lab.runner.machine import leave_cards_to_workers
from twinlens.lab.study import data
from twinlens.lab.study.config import Config
from twinlens.lab.study.folder import OURS, RunFolder
from twinlens.lab.study.growth import architectures, check_growth
from twinlens.lab.study.study_file import to_store
from twinlens.lens.declarations import declarations
from twinlens.support.imports import imported
from twinlens.support.manifest import earlier_results
from twinlens.support.sizes import memory_budget


def check(folder: RunFolder) -> tuple[dict[str, Any], data.Splits]:
    """Gives the manifest and the splits, and writes nothing."""
    config = folder.config
    leave_cards_to_workers()
    choices = every_choice(config.analysis)
    memory_budget(config.analysis.memory)
    _check_networks(config)
    _check_components(config)
    earlier = earlier_results(folder.path, "study", OURS) or {}
    if earlier:
        check_growth(folder.path, earlier, config)
    resources.check_disk(folder)

    splits = data.prepare(config.task, folder.read_split if earlier else None, earlier.get("files"))
    warnings, members = list(splits.warnings), config.members.values()
    facts = config.task.facts(splits.sentences, [member.plan for member in members])
    code = _network_code(config)
    for path, digest in earlier.get("code", {}).items():
        if code.get(path, digest) != digest:
            warnings.append(
                f"The source of {path} has changed since the study began. If it computes anything "
                "else now, the stored models are wrong for it: use another folder."
            )
    if len(config.models.seeds) == 1 and any(member.steps for member in members):
        warnings.append(
            "With one seed there is nothing to compare within a condition, so most figures are "
            "left out. Accuracy is still reported. Add seeds to models.seeds to compare them."
        )
    manifest = {
        **to_store(config),
        "finished": False,
        "last_finished": earlier.get("last_finished"),
        "architectures": earlier.get("architectures", {}) | architectures(config),
        "files": splits.files,
        **facts,
        "code": code | earlier.get("code", {}),
        "measures": declarations(choices),
        "only_ranked": [choice.label for choice in only_ranked(config.analysis)],
        "warnings": warnings,
        "environments": earlier.get("environments", []),
        "engines": earlier.get("engines", []),
    }
    return manifest, splits


def _user_networks(config: Config) -> dict[Blueprint, str]:
    plans = [member.plan for member in config.members.values()]
    return {plan: plan.maker.path for plan in plans if isinstance(plan.maker, UserNetwork)}


def _check_networks(config: Config) -> None:
    for plan, path in _user_networks(config).items():
        from twinlens.lab.models import custom

        assert plan.maker is not None
        custom.check(path, plan.maker(plan, 0), plan)


def _network_code(config: Config) -> dict[str, str]:
    """A hash of each user's network's source."""
    sources = {
        path: inspect.getsource(imported(path, "network"))
        for path in _user_networks(config).values()
    }
    return {path: hashlib.sha256(text.encode()).hexdigest() for path, text in sources.items()}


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
