"""The memory figures of each platform, read from stand-ins for what the system and MLX report."""

from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest

import mlx_notebook as mn
from mlx_notebook.engine.loading import control_groups, host_memory
from mlx_notebook.engine.loading import device as device_module
from mlx_notebook.engine.loading.device import Device

GB = 10**9


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has 64 GB, of which 40 are available. The result writes files under its /sys/fs/cgroup."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=40 * GB))
    monkeypatch.setattr(control_groups, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(control_groups, "MOUNT", tmp_path)
    for cached in ("limiting_groups", "_machine_bytes"):
        monkeypatch.setattr(host_memory, cached, getattr(host_memory, cached).__wrapped__)
    monkeypatch.setattr(mx, "get_active_memory", lambda: 0)
    monkeypatch.setattr(mx, "get_cache_memory", lambda: 0)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def named(name):
    device = Device()
    device.name, device.is_cpu = name, name == "CPU"
    return device


def version_2(folder, limit, used=6 * GB):
    stat = f"anon 1\nfile {5 * GB}\nactive_file {GB}\ninactive_file {2 * GB}"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": used, f"{folder}/memory.stat": stat}


def version_1(folder, limit):
    stat = f"inactive_file 7\ntotal_active_file {GB}\ntotal_inactive_file {2 * GB}"
    names = {"limit_in_bytes": limit, "usage_in_bytes": 6 * GB, "stat": stat}
    return {f"memory/{folder}/memory.{name}": content for name, content in names.items()}


@pytest.mark.parametrize(
    ("files", "total", "free"),
    [
        ({}, 64, 40),
        ({"memberships": "0::/", **version_2(".", "max")}, 64, 40),
        ({"memberships": "0::/", **version_2(".", 8 * GB)}, 8, 5),
        ({"memberships": "0::/", **version_2(".", 60 * GB)}, 60, 40),
        ({"memberships": "0::/job/step", **version_2("job", 8 * GB), **version_2("job/step", "max")}, 8, 5),
        ({"memberships": "0::/a/b", **version_2("a", 16 * GB, used=18 * GB), **version_2("a/b", 8 * GB)}, 8, 1),
        ({"memberships": "5:cpu:/\n4:memory:/docker/abc\n0::/", **version_1(".", 8 * GB)}, 8, 5),
        ({"memberships": "4:memory:/user", **version_1(".", 2**63 - 4096), **version_1("user", 8 * GB)}, 8, 5),
    ],
    ids=["no cgroups", "no limit", "container", "busy host", "parent", "busy parent", "v1 container", "v1 host"],
)
def test_a_cpu_has_what_the_machine_and_every_control_group_leave(machine, files, total, free):
    machine(files)
    assert (named("CPU").total_bytes(), named("CPU").free_bytes()) == (total * GB, free * GB)


@pytest.mark.parametrize(("active", "free"), [(2, 41), (50, 14)])
def test_metal_shares_the_hosts_memory_with_other_programs(machine, monkeypatch, active, free):
    monkeypatch.setattr(mx, "get_active_memory", lambda: active * GB)
    monkeypatch.setattr(mx, "get_cache_memory", lambda: GB)
    assert (named("Metal").total_bytes(), named("Metal").free_bytes()) == (64 * GB, free * GB)


def test_metals_default_budget_stays_within_what_it_recommends(machine, wired_limits):
    assert named("Metal").default_cache_bytes(weight_bytes=40 * GB) == 4 * GB


def test_cuda_has_what_is_free_on_the_card_whatever_the_host_has(machine, monkeypatch):
    machine({"memberships": "0::/", **version_2(".", 8 * GB)})
    monkeypatch.setattr(mx, "device_info", lambda: {"total_memory": 24 * GB, "free_memory": 9 * GB})
    monkeypatch.setattr(mx, "get_cache_memory", lambda: GB)
    cuda = named("CUDA")
    assert (cuda.total_bytes(), cuda.free_bytes(), cuda.default_cache_bytes()) == (24 * GB, 10 * GB, 6 * GB)


@pytest.fixture
def wired_limits(monkeypatch):
    """Every value that the engine sets the limit to, on a Mac where it was 7 and 48 is recommended."""
    limits = []
    monkeypatch.setattr(device_module, "device", lambda: named("Metal"))
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 48 * GB})
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: (limits.append(limit), 7)[1])
    return limits


def test_memory_is_wired_only_while_requests_run_and_never_once_that_is_turned_off(tiny, wired_limits):
    mn.configure(wire_memory=True)
    assert mn.Session(tiny).send("Hi", max_tokens=2).error is None
    mn.status()
    assert wired_limits == [48 * GB, 7]
    mn.configure(wire_memory=False)
    assert mn.Session(tiny).send("Hi", max_tokens=2).error is None
    mn.unload()
    assert wired_limits == [48 * GB, 7]


def test_the_wired_limit_is_left_alone_by_default(tiny, wired_limits):
    assert mn.Session(tiny).send("Hi", max_tokens=2).error is None
    assert wired_limits == []


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"memberships": "0::/", "cpu.max": "max 100000"}, float("inf")),
        ({"memberships": "0::/", "cpu.max": "250000 100000"}, 2.5),
        ({"memberships": "0::/a/b", "a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ({"memberships": "3:cpu,cpuacct:/docker/x", "cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 0.5),
        ({"memberships": "3:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, float("inf")),
    ],
    ids=["no limit", "container", "service", "v1 container", "v1 with no limit"],
)  # fmt: skip
def test_the_quota_of_cores_is_the_lowest_of_the_processs_groups(machine, files, cores):
    machine(files)
    assert control_groups.core_quota() == cores
