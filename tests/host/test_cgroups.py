import pytest

from cake.host.cgroups import cpu_quota, free_in_cgroup

V2 = {
    "proc/self/cgroup": "0::/a/b\n",
    "sys/fs/cgroup/a/b/cpu.max": "max 100000\n",
    "sys/fs/cgroup/a/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/a/b/memory.max": "9000\n",
    "sys/fs/cgroup/a/b/memory.current": "100\n",
    "sys/fs/cgroup/a/b/memory.stat": "inactive_file 0\n",
    "sys/fs/cgroup/a/memory.max": "5000\n",
    "sys/fs/cgroup/a/memory.current": "2000\n",
    "sys/fs/cgroup/a/memory.stat": "anon 9\ninactive_file 500\n",
}
V1 = {
    "proc/self/cgroup": "3:cpu,cpuacct:/a\n2:memory:/a\n",
    "sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": "150000\n",
    "sys/fs/cgroup/cpu/a/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500\n",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_the_tightest_limit_counts(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cpu_quota(tmp_path), free_in_cgroup(tmp_path)) == (1.5, 3500)
