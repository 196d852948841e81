import os

import pytest

from ortdiffusion import Pipeline
from ortdiffusion.runtime.providers import threads


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """limit(files, allowed): a host of 64 cores, with these cgroup files and that affinity."""

    def apply(files, allowed=64):
        for name, text in {"own": "0::/app/web\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(threads, "_CGROUP", tmp_path)
        monkeypatch.setattr(threads, "_OWN_GROUPS", tmp_path / "own")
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
    ],
)
def test_limits(limit, files, allowed, expected):
    limit(files, allowed)
    assert threads.usable_threads() == expected


@pytest.mark.parametrize(("asked", "expected"), [(None, 3), (2, 2)])
def test_sessions_follow_the_limit_unless_told_otherwise(limit, asked, expected):
    limit({"cpu.max": "300000 100000\n"})
    with Pipeline("demo", provider="cpu", threads=asked) as pipe:
        pipe.generate("a dog", steps=1)
        options = [s._session.get_session_options() for s in pipe._pool._sessions.values()]
        assert {each.intra_op_num_threads for each in options} == {expected}
