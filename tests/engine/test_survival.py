"""Kills, signals, full disks and rival runs: the same command finishes, and nothing finished is done again."""

import errno
import json
import os
import random
import shutil
import signal
import time

import pytest
from kit import programs, tiny

import tunecast
from tunecast.llamacpp import header as headers
from tunecast.store import files, output
from tunecast.store.hashing import hash_file

QUICK = {
    "train": {"max_steps": 40, "checkpoint_minutes": 0, "lora_dropout": 0.1},
    "export": {"quants": ["Q8_0"]},
    "verify": {"samples": 8},
}
STAGES = (
    "tokenizer",
    "data",
    "preflight",
    "train",
    "reference",
    "original",
    "tuning",
    "merge",
    "convert",
    "quantize",
    "stamp",
    "verify",
    "publish",
)
OTHER_KINDS = {"preflight": ("architecture", "vocabulary"), "tuning": ("exam", "judge"), "verify": ("file-exam",)}


def hashes(folder):
    """The reports hold times, so they are only required to be whole."""
    listed = files.listing(folder) if folder.exists() else {}
    assert "report.json" not in listed or json.loads(listed["report.json"].read_text())["ok"]
    return {
        name: hash_file(path)
        for name, path in listed.items()
        if not name.startswith(("report", ".tunecast.json", "README"))
    }


def manifests(store):
    return {path: path.read_bytes() for path in store.glob("artifacts/*/*/manifest.json")}


@pytest.fixture(scope="session")
def unbroken(once, model):
    def run(folder):
        reply = programs.tunecast(
            "run",
            tiny.write_config(folder, model, **QUICK),
            "--no-prefect",
            env={"TUNECAST_STORE": str(folder / "store")},
        )
        assert reply["ok"], reply["error"]
        files.write_json(folder / "seconds.json", {stage["name"]: stage["seconds"] for stage in reply["stages"]})

    return once("unbroken", run)


def kill_and_finish(unbroken, folder, stage, fraction):
    """Kill a run when `fraction` of `stage` has passed. The stages before it are taken from the unbroken run."""
    shutil.copytree(unbroken, folder, ignore=shutil.ignore_patterns("out", "releases"))
    store, env = folder / "store", {"TUNECAST_STORE": str(folder / "store")}
    for kind in (kind for later in STAGES[STAGES.index(stage) :] for kind in (later, *OTHER_KINDS.get(later, ()))):
        files.remove(store / "artifacts" / kind)
        files.remove(store / "scratch" / kind)
    process, mark = programs.start("run", folder / "tiny.yaml", "--no-prefect", log=folder / "log", env=env)
    programs.wait_for(lambda: f"\n{stage}" in "\n" + (folder / "log").read_text())
    time.sleep(fraction * files.read_json(unbroken / "seconds.json")[stage])
    process.kill()
    process.wait()
    programs.wait_for(lambda: not programs.marked(mark), 10)
    wanted, finished = hashes(unbroken / "out"), manifests(store)
    assert hashes(folder / "out").items() <= wanted.items()
    with files.lock(store, wait=False) as free:
        assert free
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNECAST_STORE", str(store))
        tunecast.run(folder / "tiny.yaml")
    assert hashes(folder / "out") == wanted and finished.items() <= manifests(store).items()
    assert not list(folder.glob(".*")) and not list(store.glob("**/*.partial"))


@pytest.mark.parametrize("stage, fraction", [("train", 0.8), ("verify", 0.6), ("publish", 0.9)])
def test_after_kill_9_the_same_command_gives_the_same_files(unbroken, tmp_path, stage, fraction):
    kill_and_finish(unbroken, tmp_path / "run", stage, fraction)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(50))
def test_a_kill_at_a_random_moment_changes_nothing(unbroken, tmp_path, seed):
    chance = random.Random(seed)
    kill_and_finish(unbroken, tmp_path / "run", chance.choice(STAGES), chance.random())


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_and_leaves_no_process(job, tmp_path, store, number):
    process, mark = programs.start("run", job, "train.max_steps=99999", log=tmp_path / "log")
    programs.wait_for(lambda: "99999 steps" in (tmp_path / "log").read_text())
    time.sleep(1)
    process.send_signal(number)
    assert process.wait() == 1 and programs.marked(mark) == []
    said = (tmp_path / "log").read_text()
    assert "Stopped" in said and "Traceback" not in said and list(store.glob("checkpoints/*/*/seal.json"))


@pytest.mark.full
def test_two_runs_at_once_share_their_work(job, tmp_path):
    arguments = "run", job, "train.max_steps=20", "--no-prefect", "--json"
    running = [
        programs.start(*arguments, f"name={name}", f"output={name}", log=tmp_path / f"{name}.log")[0] for name in "ab"
    ]
    assert [process.wait() for process in running] == [0, 0]
    replies = [json.loads((tmp_path / f"{name}.log").read_text().splitlines()[-1]) for name in "ab"]
    done = [stage["name"] for reply in replies for stage in reply["stages"] if stage["status"] == "ran"]
    assert [done.count(name) for name in ("train", "reference", "merge", "convert", "quantize", "stamp")] == [
        1,
        1,
        1,
        1,
        1,
        2,
    ]


@pytest.mark.parametrize("victim", [(headers, "write"), (shutil, "copyfile")])
def test_a_full_disk_keeps_the_last_output_and_the_same_command_finishes(job, executed, monkeypatch, victim):
    def no_space(source, target, **_):
        open(target, "w").close()  # noqa: PTH123
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = hashes(job.parent / "out")
    with monkeypatch.context() as patch, pytest.raises(tunecast.StageError, match="(?i)no space left"):
        patch.setattr(*victim, no_space)
        tunecast.run(job, ["name=b"])
    assert hashes(job.parent / "out") == before
    assert tunecast.run(job, ["name=b"]).ok and set(executed) - {"judge"} == {"stamp", "verify", "file-exam", "publish"}


def test_publishing_never_deletes_what_it_did_not_write(job):
    out = job.parent / "out"
    for name in ("notes.txt", "adapter/mine.txt", "b-F16.gguf", "Modelfile"):
        (out / name).write_text(f"my {name}")
    assert tunecast.run(job).stages[-1].status == "cached"
    tunecast.run(job, ["name=b"])
    kept = {
        "notes.txt": "notes.txt",
        "adapter/mine.txt": "adapter/mine.txt",
        "b-F16.gguf.bak": "b-F16.gguf",
        "Modelfile.bak": "Modelfile",
    }
    assert {name: (out / name).read_text() for name in kept} == {name: f"my {text}" for name, text in kept.items()}


def test_the_output_folder_can_be_damaged_or_deleted_without_harming_the_store(job, executed):
    before = hashes(job.parent / "out")
    (job.parent / "out" / "adapter" / "adapter_model.safetensors").write_text("x")
    assert tunecast.run(job).stages[-1].status == "ran"
    shutil.rmtree(job.parent / "out")
    tunecast.run(job)
    assert hashes(job.parent / "out") == before and executed == []


def test_a_ledger_cannot_lead_out_of_the_output_folder(tmp_path):
    files.write_json(tmp_path / output.LEDGER, {"files": {"../a": [], "/etc/b": [], "c": []}})
    assert list(output.written(tmp_path)) == ["c"]
