"""Measuring whatever a run folder lacks of one checkpoint alone."""

from twinlens.lab import paper
from twinlens.lab.analysis.evaluation import evaluate
from twinlens.lab.analysis.network import Network
from twinlens.lab.analysis.records import merged
from twinlens.lab.paper import algorithm, inspection
from twinlens.lab.study.config import Member
from twinlens.lab.study.folder import RunFolder
from twinlens.support.files import read_json, write_json
from twinlens.support.tensors import write_tensors


def score(folder: RunFolder, member: Member, step: int) -> None:
    config = folder.config
    wanted = {folder.evaluation(member, step): folder.sentences_at(member, step)}
    if step == member.steps:  # so that a change over training is not a change of sentences
        wanted[folder.evaluation(member, step, fewer=True)] = config.analysis.earlier_sentences
    of_paper = paper.applies_to(config.outline)
    for path, most in wanted.items():
        if read_json(path) is None:
            network = Network.load(folder, member, step)
            records = merged(
                evaluate(network, split, config.task.fewer(folder.splits[split], most))[0]
                for split in config.outline.splits
            )
            if of_paper:
                shifted = folder.splits[config.outline.shifted][:most]
                records["algorithm"] = list(algorithm.readings(network, shifted))
            write_json(path, records)
    if step == member.steps and read_json(path := folder.inspection(member)) is None:
        network = Network.load(folder, member, step)
        write_json(path, inspection.inspect(network, folder.splits) if of_paper else {})


def answer(folder: RunFolder, member: Member, split: str) -> None:
    """One pass over a whole split serves the model's accuracy, and its agreement with others."""
    network, path = Network.load(folder, member, member.steps), folder.answers(member)[split]
    records, picked = evaluate(network, split, folder.splits[split])
    write_json(path.with_suffix(".json"), records)
    write_tensors(path, {"answers": picked})
