"""What the page learns of a command in another process."""

import os
import signal

from kit import programs, tiny

from tunecast import activity
from tunecast.folders import tools_folder


def ended(job):
    return programs.wait_for(lambda: not (last := activity.latest(job)).is_live and last)


def test_a_failure_is_kept_in_the_commands_words_and_without_an_addresses_secret(tmp_path, model):
    job = tiny.write_config(tmp_path, model)
    reply = programs.tunecast("run", job, "train.rank=x", "data.eval=http://127.0.0.1:1/a.csv?key=hush")
    assert (last := ended(job)).state == "failed" and last.error == reply["error"]
    assert "hush" not in last.path.read_text() and last.overrides[0] == "train.rank=x" and last.is_redacted


def test_a_killed_run_is_told_from_a_live_one(tmp_path, model):
    activity.start(job := tiny.write_config(tmp_path, model), ["run", str(job), "--no-prefect"], tmp_path)
    assert (last := activity.latest(job)).state == "running"
    os.kill(last.pid, signal.SIGKILL)
    assert ended(job).state == "killed"


def test_a_cache_that_cannot_be_written_changes_nothing(job, tmp_path):
    env = {"XDG_CACHE_HOME": str(job), "TUNECAST_TOOLS": str(tools_folder())}
    assert programs.tunecast("run", job, "--until", "data", env=env)["ok"]
