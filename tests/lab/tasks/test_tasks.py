"""Flip-flop, files of tokens and a user's own task, up to the examples that a study gets."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import twinlens as tl
from twinlens.lab.study import data
from twinlens.lab.study.study_file import load_config

ROOT = Path(__file__).parents[3]
FEW = ["data.train_sentences=300", "data.eval_sentences=300"]


def prepared(source, *changes):
    task = load_config(str(source), changes).task
    return task, data.prepare(task)


def test_flip_flop_reads_give_the_last_write_and_only_they_are_scored():
    task, made = prepared("flipflop", *FEW)
    shares = {"train": 0.8, "in_distribution": 0.8, "dense": 0.1, "sparse": 0.98}
    assert list(made.sentences) == list(shares)
    for split, examples in made.sentences.items():
        scored, distances, between = [], [], []
        for line in task.lines(examples):
            instructions, bits = line.split()[::2], line.split()[1::2]
            assert (len(bits), instructions[0], instructions[-1]) == (32, "w", "r")
            between += instructions[1:-1]
            for place, (instruction, bit) in enumerate(zip(instructions, bits, strict=True)):
                if instruction == "w":
                    memory, written = bit, place
                if instruction == "r":
                    assert bit == memory
                    distances.append(place - written)
                scored += [False, instruction == "r"]
        assert examples.scored.tolist() == scored
        assert examples.breakdowns["distance"][examples.scored].tolist() == distances
        rest = (1 - shares[split]) / 2
        found = [between.count(each) / len(between) for each in "iwr"]
        assert found == pytest.approx([shares[split], rest, rest], abs=0.016)
    assert (task.outline.familiar, task.outline.shifted) == ("in_distribution", "sparse")


def test_more_examples_leave_the_first_as_they_were():
    task = load_config("flipflop").task
    assert list(task.lines(task.draw("sparse", 9, {})))[:4] == list(
        task.lines(task.draw("sparse", 4, {}))
    )


def test_accuracy_counts_the_scored_rows_among_the_answers():
    task = load_config("flipflop").task
    examples, tally = task.parse(["w 1 r 1 i 0 r 1", "w 0 r 0"], ""), task.tally()
    tally.add(examples, np.tile([0.0, 1.0], (12, 1)))  # always answers 1
    assert (tally.shares, tally.scored) == ({"accuracy": 2 / 3}, 3)
    assert tally.breakdowns["distance"].shares() == [(1, 0.5, 2), (3, 1.0, 1)]


def token_study(folder, settings="answer_after = '=>'", **files):
    files = {"train": "1 + 1 => 2\n2 + 1 => 3\n", "test": "1 + 2 => 3\n"} | files
    for split, text in files.items():
        (folder / f"{split}.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    named = "\n".join(f"{split} = '{split}.txt'" for split in files)
    text = f"extends = 'quick'\n[data]\ntask = 'tokens'\n{settings}\n[data.files]\n{named}"
    (folder / "study.toml").write_text(text)
    return folder / "study.toml"


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "START", "#", "NA", "é", "=>"]), max_size=5), min_size=1
    ),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from([" ", "\t", "  "]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_token_files_read_alike_however_they_were_saved(
    tmp_path_factory, questions, end, gap, encoding
):
    lines = [[*words, "=>", "b"] for words in questions]
    saved = end.join(gap.join(words) for words in lines).encode(encoding)
    task, made = prepared(token_study(tmp_path_factory.mktemp("tokens"), train=saved, test="=> b"))
    train = task.from_arrays(task.to_arrays(made.sentences["train"]))
    assert [line.split() for line in task.lines(train)] == lines
    expected = [place > words.index("=>") for words in lines for place in range(len(words))]
    assert train.scored.tolist() == expected
    assert 0 not in train.targets
    assert np.flatnonzero(train.inputs() == 0).tolist() == train.starts.tolist()


def test_without_a_marker_every_token_is_scored(tmp_path):
    task, made = prepared(token_study(tmp_path, "", longer="1 + 1 + 1 => 3\n1 + 1 => 2"))
    assert made.sentences["longer"].scored.all()
    assert (task.outline.familiar, task.outline.shifted) == ("test", "longer")
    assert made.warnings[0].startswith("1 of the 2 sentences of longer also occur in training")


@pytest.mark.parametrize(
    ("files", "changes", "message"),
    [
        (
            {"test": "1 + 1 => 2\n\n1 + 7 => 2"},
            [],
            r"test.txt, line 3, has the token '7', which is nowhere",
        ),
        ({"test": "1 + 1 2"}, [], "test.txt, line 1, lacks the marker '=>'"),
        ({"train": "1 => 2\n1 + 1=>2"}, [], "train.txt, line 2, lacks the marker"),
        ({"test": "1 + 1=>2"}, [], "test.txt, line 1, lacks the marker"),
        ({"test": "1 + 1 =>"}, [], "line 1, has nothing after the marker"),
        (
            {"test": "1 => 1\n" + "1 " * 127 + "=> 2"},
            [],
            "line 2, has 129 tokens, and the limit is 128",
        ),
        ({"test": " \n"}, [], "test.txt is empty"),
        ({"train": ""}, [], "train.txt is empty"),
        ({"train": "1+1=>2\n2+1=>3"}, ["data.answer_after='=>'"], "line 1, lacks the marker"),
        ({"train": "é".encode("utf-16-le") + b" \0"}, [], "encoding with data.encoding"),
        ({"Test": "1 => 2"}, [], "'Test' cannot name a split"),
        ({}, ["data.shifted=tset"], "Did you mean 'test'"),
        ({}, ["data.files.more=absent.txt"], "absent.txt"),
        ({}, ["data.bracket_types=3"], 'belongs to the task "dyck"'),
        ({}, ["models.architectures=[construction]"], "no construction"),
        ({}, ["models.architectures=[encoder]"], "may give the targets away"),
        ({}, ["data.task=flipflop"], "draws its own examples"),
    ],
)
def test_bad_token_files_name_the_file_the_line_and_the_fix(tmp_path, files, changes, message):
    with pytest.raises(tl.InputError, match=message):
        prepared(token_study(tmp_path, **files), *changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["data.task=flipflip"], "Did you mean 'flipflop'"),
        (["data.task=tokens"], r"Under \[data.files\], add"),
        (["data.task=flipflop", "data.max_length=9"], "Make it even"),
        (["data.answer_after=x"], 'belongs to the task "tokens"'),
        (["data.task=no_such_module.Task"], "Cannot import the task"),
        (["data.task=pathlib.Path"], "subclass of twinlens.Task"),
    ],
)
def test_bad_choices_of_task(changes, message):
    with pytest.raises(tl.InputError, match=message):
        load_config("quick", changes)


def test_flip_flop_takes_a_network_that_has_no_heads():
    config = load_config("flipflop", ["models.architectures=[lstm]"])
    assert {member.plan.family for member in config.members.values()} == {"lstm"}


def test_earlier_checkpoints_are_scored_on_lines_from_all_over_a_file(tmp_path):
    task, made = prepared(token_study(tmp_path, test="1 => 1\n" * 100 + "2 => 2\n" * 100))
    lines = list(task.lines(task.fewer(made.sentences["test"], 100)))
    assert (len(lines), 35 < lines.count("2 => 2") < 65) == (100, True)


def test_a_users_task_that_can_be_learned_by_heart_gets_a_warning(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    (warning,) = prepared("quick", "data.task=own_task.Parity", *FEW)[1].warnings
    assert "sentences of in_distribution also occur in training" in warning


numbers = itertools.count()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("vocabulary = ('0', '1', '=', 'even')", "answers must list"),
        ("vocabulary = ('0', '0')", "different strings"),
        ("vocabulary = ('0', '=', 'even', 'odd')", "has the token '1', which is not in the task's"),
        ("def (", "failed with SyntaxError"),
        ("splits = ['longer']", "must say what each test split holds"),
        ("splits = {'../up': 'away'}", "small letters"),
        ("def draw(self, split, rng): return '0 = even'", "gave one string"),
        ("def draw(self, split, rng): return 1 / 0", "failed with ZeroDivisionError"),
        ("def draw(self, split, rng): return ['0'] * 200", "Example 1 of .* has 200 tokens"),
        ("def scored(self, tokens): return [len(tokens) - 1]", "one True or False for each"),
        ("def scored(self, tokens): return [False] * len(tokens)", "no token that is scored"),
        (
            "def scored(self, tokens): return [t == '=' for t in tokens]",
            "not among the task's `answers`",
        ),
        ("def breakdowns(self, tokens): return {'n': 3}", "one whole number for each token"),
        (
            "def breakdowns(self, tokens): return {'seed': [0] * len(tokens)}",
            "cannot name a column",
        ),
    ],
)
def test_a_users_faulty_task_gets_a_message(tmp_path, monkeypatch, body, message):
    name = f"faulty_task_{next(numbers)}"
    (tmp_path / f"{name}.py").write_text(
        f"from own_task import Parity\nclass Mine(Parity):\n    {body}"
    )
    for folder in (tmp_path, ROOT / "examples"):
        monkeypatch.syspath_prepend(folder)
    with pytest.raises(tl.InputError, match=message):
        prepared("quick", f"data.task={name}.Mine", *FEW)


def test_only_tasks_and_paper_know_of_brackets():
    lab = ROOT / "src/twinlens/lab"
    for path in lab.rglob("*.py"):
        if path.relative_to(lab).parts[0] not in ("tasks", "paper"):
            assert not re.search("bracket|closers|opener|unseen_|dyck", path.read_text(), re.I), (
                path
            )
