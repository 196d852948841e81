import os
import sys

import pytest

from ortdiffusion import Pipeline
from ortdiffusion.runtime.engine import machine
from ortdiffusion.runtime.engine.providers import PROVIDERS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups")
OWN_GROUPS = "4:memory:/app/web\n3:cpuset:/other\n2:cpu,cpuacct:/app/web\n0::/app/web\n"


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """limit(files, allowed): a host of 64 cores, with these cgroup files and that affinity."""

    def apply(files, allowed=64):
        for name, text in {"own": OWN_GROUPS, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(machine, "_CGROUP", tmp_path)
        monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)

    return apply


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, 64, None),
        ({}, 6, 6),
        ({"cpu.max": "max 100000\n"}, 64, None),
        ({"cpu.max": "250000 100000\n"}, 64, 2),
        ({"cpu.max": "50000 100000\n"}, 64, 1),
        ({"cpu.max": "800000 100000\n"}, 3, 3),
        ({"app/cpu.max": "400000 100000\n", "app/web/cpu.max": "max 100000\n"}, 64, 4),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64, None),
        ({"cpu/app/cpu.cfs_quota_us": "500\n", "cpu/app/cpu.cfs_period_us": "100\n"}, 64, 5),
        ({"cpu/other/cpu.cfs_quota_us": "500\n", "cpu/other/cpu.cfs_period_us": "100\n"}, 64, None),
    ],
)
def test_limits(limit, files, allowed, expected):
    limit(files, allowed)
    assert machine.usable_threads() == expected


@pytest.mark.parametrize(("asked", "expected"), [(None, 3), (2, 2)])
def test_sessions_follow_the_limit_unless_told_otherwise(limit, asked, expected):
    limit({"cpu.max": "300000 100000\n"})
    with Pipeline("demo", provider="cpu", threads=asked) as pipe:
        pipe.generate("a dog", steps=1)
        options = [s._session.get_session_options() for s in pipe._pool._sessions.values()]
        assert {each.intra_op_num_threads for each in options} == {expected}


def test_free_memory_is_known():
    assert 10**7 < machine.free_host_memory() < 10**14


@pytest.mark.parametrize("group", ["", "app/", "app/web/"])
@pytest.mark.parametrize(
    ("root", "limit_file", "unlimited", "usage"),
    [
        ("", "memory.max", "max", "anon 1000\nfile 500\nanon_thp 9\n"),
        ("memory/", "memory.limit_in_bytes", 2**63 - 4096, "cache 500\nrss 7\ntotal_rss 1000\n"),
    ],
)
def test_free_memory_follows_the_tightest_group(limit, group, root, limit_file, unlimited, usage):
    files = {f"{root}{each}{limit_file}": f"{unlimited}\n" for each in ("", "app/", "app/web/")}
    files |= {f"{root}{group}{limit_file}": "3000\n", f"{root}{group}memory.stat": usage}
    limit(files | {f"{root}other/{limit_file}": "5\n"})
    assert machine.free_memory(PROVIDERS["cpu"]) == machine.free_host_memory(with_swap=True) == 2000
