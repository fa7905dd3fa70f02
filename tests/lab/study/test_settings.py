"""Presets, study files and `--set`. Nothing here trains."""

import pytest

from tests.command import TINY, contents, twinlens
from twinlens import InputError
from twinlens.lab.runner import machine
from twinlens.lab.runner.checks import check
from twinlens.lab.study import data
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.study.study_file import PRESETS, load_config


def test_the_paper_preset_is_the_papers():
    config = load_config("paper")
    assert len(config.members) == 15
    assert (config.training.steps, config.training.batch_size) == (500_000, 128)
    plan = config.members["decoder-w256-s2"].plan
    assert (plan.layers, plan.heads, plan.vocabulary, plan.max_length) == (2, 1, 42, 512)


@pytest.mark.parametrize("preset", sorted(set(PRESETS) - {"flipflop"}))
def test_every_dyck_preset_warms_up_for_one_or_two_hundredths_of_its_steps(preset):
    training = load_config(preset).training
    assert 45 <= training.steps / training.warmup_steps <= 100


def test_a_study_file_extends_a_preset_and_set_goes_on_top(tmp_path):
    text = 'extends = "quick"\r\n[training]\r\nsteps = 7\r\nlearning_rate = 1\r\n'
    (path := tmp_path / "mine.toml").write_bytes(text.encode("utf-8-sig"))
    changes = ["models.widths=[8, 4]", "models.architectures=[decoder,rnn]", "models.heads=2"]
    config = load_config(str(path), [*changes, "training.loss_average=sentence"])
    assert (config.training.steps, config.data.bracket_types) == (7, 8)
    assert config.training.loss_average == "sentence"
    heads = {name: member.plan.heads for name, member in config.members.items() if "s0" in name}
    assert heads == {"decoder-w4-s0": 2, "decoder-w8-s0": 2, "rnn-w4-s0": 1, "rnn-w8-s0": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["training.stepz=5"], "Unknown key 'training.stepz'. Did you mean 'training.steps'"),
        (["steps=5"], "Did you mean 'training.steps'"),
        (["trainng.steps=5"], "Did you mean 'training'"),
        (["training.steps=many"], "training.steps should be a whole number; found 'many'"),
        (["analysis.likeness_sentences=some"], 'sentences should be a whole number .* or "all"'),
        (["training.steps=true"], "should be a whole number"),
        (["training.steps=0"], "greater than or equal to 1"),
        (["training.learning_rate=nan"], "finite"),
        (["training.steps"], "KEY=VALUE"),
        (["models=3"], "models should be a table"),
        (["models.widths=16"], "models.widths should be a list"),
        (["models.seeds=[1,1]"], "lists 1 twice"),
        (["models.seeds=[]"], "at least 1 item"),
        (["models.architectures=[decodr]"], "Did you mean 'decoder'"),
        (["models.heads=3"], "3 heads, which do not divide width 16"),
        (["models.heads=16", "models.positions=rotary"], "multiple of 32"),
        (["models.architectures=[rnn]", "models.heads=2"], "models.heads does not apply to rnn"),
        (["models.variants.x={architecture='lstm',norm='after'}"], "x.norm does not apply to lstm"),
        (["models.variants.x={architecture='rnn',layer=1}"], "mean 'models.variants.x.layers'"),
        (["models.variants.x={heads=2}"], "x.architecture is missing"),
        (["models.variants.'../up'={architecture='rnn'}"], "cannot name a variant"),
        (["data.deep_max_depth=5"], "Raise it above data.max_depth"),
        (["data.max_length=12"], "unseen_depth cannot be filled"),
        (["data.files.trian=x.txt"], "Did you mean 'train'"),
        (["slurm.partition='a; reboot'"], "slurm.partition should match"),
    ],
)
def test_bad_settings_name_the_key_and_the_fix(changes, message):
    with pytest.raises(InputError, match=message):
        load_config("quick", changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[data\n", "not valid TOML.*line 1"),
        ("extends = 'mine.toml'", "itself"),
        ("extends = 'quik'", "'quick'"),
    ],
)
def test_bad_study_files(tmp_path, text, message):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(str(path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            ["data.max_length=10", "data.train_sentences=9999"],
            "The unseen_structure split cannot be filled",
        ),
        (["models.widths=[16384]", "models.layers=64"], "of memory"),
        (
            [
                "training.steps=100000000",
                "training.checkpoints_per_decade=100",
                f"models.seeds={list(range(250))}",
            ],
            "of disk",
        ),
        (["analysis.measures=[ckaa]"], "Did you mean 'cka'"),
        (["analysis.components=[finale]"], "Did you mean 'final'"),
    ],
)
def test_a_study_that_cannot_be_done_is_refused_before_anything_is_written(
    tmp_path, changes, message
):
    sets = [f"--set={change}" for change in changes]
    errors = twinlens("study", *TINY, *sets, "--out", tmp_path / "run", status=2).stderr
    assert message in errors
    assert len(errors.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_a_folder_with_someone_elses_files_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "will not replace" in twinlens("study", *TINY, "--out", tmp_path, status=2).stderr
    assert contents(tmp_path) == {"report.html": b"mine"}


def test_a_users_files_replace_splits(tmp_path):
    (tmp_path / "train.txt").write_text("(a a) END\n(b (a a) b) END\n" + "(a a) " * 30)
    (tmp_path / "deep.txt").write_text("(a (a (a a) a) a) END\n(c (c c) c) END\n")
    files = "[data.files]\ntrain = 'train.txt'\nunseen_depth = 'deep.txt'"
    (path := tmp_path / "mine.toml").write_text(f"extends = {TINY[0]!r}\n{files}")
    splits = data.prepare(load_config(str(path)).task)
    assert [len(each) for each in splits.sentences.values()] == [2, 60, 60, 2]
    assert splits.files["train"]["dropped_as_too_long"] == 1
    dropped, repeated, shallow = splits.warnings
    assert "1 lines of train.txt are longer than the 48 tokens" in dropped
    assert "of in_distribution also occur in training" in repeated
    assert "1 of the 2 sentences of unseen_depth are no deeper" in shallow
    shallow = [
        "data.max_depth=1",
        "data.deep_max_depth=2",
        "models.architectures=[decoder,construction]",
    ]
    with pytest.raises(InputError, match="nest 3 deep, and construction counts only to"):
        check(RunFolder(tmp_path / "run", load_config(str(path), shallow)))
    with pytest.raises(InputError, match=r"uses the bracket 'c'.* Set data\.bracket_types to 3"):
        data.prepare(load_config(str(path), ["data.bracket_types=2"]).task)


def test_each_gpu_gets_one_worker(tmp_path, monkeypatch):
    (tmp_path / "jax_plugins").mkdir()  # what JAX's CUDA support installs
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    assert machine.default_workers() == 3
    assert [machine.worker_environment(i)["CUDA_VISIBLE_DEVICES"] for i in range(3)] == list("467")
