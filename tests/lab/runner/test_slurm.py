"""The marked tests need a real Slurm: `make test-slurm` starts one."""

import json
import os
import subprocess

import pytest

from tests.command import TINY, contents, twinlens
from tests.lab.runner.test_faults import wait_for


def slurm(*command):
    return subprocess.check_output(command, text=True).strip()


def wait_for_an_empty_queue():
    subprocess.run(
        ["sh", "-c", 'while [ -n "$(squeue -h)" ]; do sleep 1; done'], timeout=600, check=True
    )


def test_without_sbatch_there_is_one_message(tmp_path):
    command = ["study", *TINY, "--slurm", "--out", tmp_path / "run"]
    errors = twinlens(*command, status=2, env=os.environ | {"PATH": str(tmp_path)}).stderr
    assert errors == "Error: There is no sbatch here. Run on a login node, or leave out --slurm.\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.slurm
def test_a_rejected_submission_is_one_message(tmp_path):
    command = ["study", *TINY, "--slurm", "--set=slurm.partition=nowhere", "--out", tmp_path]
    (message,) = twinlens(*command, status=2).stderr.splitlines()
    assert "Slurm refused the job: invalid partition" in message
    assert not slurm("squeue", "-h")


@pytest.mark.slurm
def test_a_requeued_study_gives_the_tables_of_a_local_one(tmp_path):
    study = ["study", *TINY, "--set=training.steps=6000"]
    local, cluster = tmp_path / "local", tmp_path / "on cluster"
    twinlens(*study, "--out", local)

    submitted = twinlens(*study, "--slurm", "--out", cluster).stdout
    assert [line.partition(": ")[2] for line in submitted.splitlines()[:3]] == [
        *("training of 4", "analysis", "report")
    ]
    job = submitted.split()[2].rstrip(":") + "_0"
    wait_for(lambda: list(cluster.glob("analysis/decoder-w4-s0/accuracy-100-*")))
    # What Slurm sends before it pre-empts a job. The requeue can make scancel report failure.
    subprocess.run(["scancel", "--signal=USR2", job], capture_output=True, check=False)
    wait_for(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job))
    assert list(cluster.glob("models/decoder-w4-s0/resume-*"))
    assert "Slurm is still working" in twinlens(*study, "--out", cluster, status=2).stderr
    assert "The study is running." in twinlens("status", cluster).stdout
    wait_for(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", job))
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # or it would wait two minutes
    wait_for_an_empty_queue()
    assert contents(cluster, "tables/*") == contents(local, "tables/*") != {}
    assert (cluster / "report.html").exists()

    more = twinlens(*study, "--set=models.seeds=[0,1,2]", "--slurm", "--out", cluster).stdout
    assert "training of 2" in more
    wait_for_an_empty_queue()
    assert "The study is finished." in twinlens("status", cluster).stdout


@pytest.mark.slurm
@pytest.mark.parametrize("ending", ["pre-empted", "cancelled"])
def test_a_job_saves_when_slurm_ends_it(tmp_path, ending):
    endless = ["--set=training.steps=9000000", "--set=models.widths=[4]", "--set=models.seeds=[0]"]
    submitted = twinlens("study", *TINY, *endless, "--slurm", "--out", tmp_path).stdout
    job = submitted.split()[2].rstrip(":")
    try:
        wait_for(lambda: list(tmp_path.glob("analysis/*/accuracy-1000-*")))
        assert not list(tmp_path.glob("models/*/resume-*"))
        if ending == "cancelled":
            slurm("scancel", job)
        else:
            slurm("sbatch", "--partition=urgent", "-n2", "--output=/dev/null", "--wrap=true")
        state = "CANCELLED" if ending == "cancelled" else "PENDING"
        wait_for(lambda: f"JobState={state}" in slurm("scontrol", "show", "job", job))
        wait_for(lambda: not slurm("squeue", "-h", "--states=COMPLETING"))
        assert list(tmp_path.glob("models/*/resume-*"))
        # Slurm requeues it once or never, and it exits by itself, before it would be killed.
        restarts = 0 if ending == "cancelled" else 1
        assert f"Restarts={restarts}" in slurm("scontrol", "show", "job", job)
        assert "Saved, and stopped" in next(tmp_path.glob(f"slurm/{job}_*.err")).read_text()
    finally:
        slurm("scancel", "--me")
        wait_for_an_empty_queue()


@pytest.mark.slurm
def test_a_sweep_on_token_files_trains_in_one_fused_job(tmp_path):
    for name, lines in {
        "train": "a b c d a b\nb c d a\n" * 9,
        "test": "c d a b\nd a b c d",
    }.items():
        (tmp_path / f"{name}.txt").write_text(lines)
    changes = [
        *("data.task=tokens", "data.files.train=train.txt", "data.files.test=test.txt"),
        *("models.widths=[16]", "training.steps=2", "training.engine=fused"),
        *("sweep.training.weight_decay=[0,0.1]", "analysis.ranked_measures=[]"),
    ]
    command = ["study", *TINY, *(f"--set={change}" for change in changes), "--slurm", "--out=run"]
    twinlens(*command, cwd=tmp_path, env=os.environ | {"TRITON_INTERPRET": "1"})
    wait_for_an_empty_queue()
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert manifest["finished"]
    assert [each["engine"] for each in manifest["engines"]] == ["fused"]
    assert (tmp_path / "run/tables/effects.csv").exists()
