"""A container's cap counts, and not the memory of the machine around it."""

import psutil
import pytest

from tunecast import memory

SECOND = {"pod/memory.max": 9000, "pod/memory.stat": "anon 4000\nfile 5000", "pod/job/memory.max": "max"}
# Inside a container, the group that the process is listed under is mounted as the root.
FIRST = {"memory/memory.limit_in_bytes": 9000, "memory/memory.stat": "total_cache 5000\ntotal_rss 4000"}


@pytest.mark.parametrize("listed, groups", [("0::/pod/job", SECOND), ("4:memory:/docker/1\n1:cpu:/\n0::/", FIRST)])
def test_a_cap_above_the_process_is_its_memory_and_cached_files_count_as_free(tmp_path, monkeypatch, listed, groups):
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    assert memory.total() == psutil.virtual_memory().total
    for name, text in (
        {f"sys/fs/cgroup/{name}": text for name, text in groups.items()} | {"proc/self/cgroup": listed}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (memory.total(), memory.available()) == (9000, 5000)
