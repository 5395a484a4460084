import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.host.cpus import detect_cpus
from cake.host.requests import GRAMMAR, checked_request, describe_cpus, describe_request

V1 = {
    "proc/self/cgroup": "3:cpu,cpuacct:/a\n",
    "sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": "250000\n",
    "sys/fs/cgroup/cpu/a/cpu.cfs_period_us": "100000\n",
}
V2 = {"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/cpu.max": "250000 100000\n"}


def machine(root, places, files=()):
    """`places` has each hardware thread's NUMA node, package and core."""
    files = {"proc/cpuinfo": "processor\t: 0\nmodel name\t: Some CPU\n", **dict(files)}
    for thread, place in enumerate(places):
        folder = f"sys/devices/system/cpu/cpu{thread}"
        siblings = ",".join(str(other) for other, its in enumerate(places) if its == place)
        files[f"{folder}/node{place[0]}/cpulist"] = ""
        files[f"{folder}/topology/physical_package_id"] = f"{place[1]}\n"
        files[f"{folder}/topology/thread_siblings_list"] = f"{siblings}\n"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


TWO_SOCKETS = [(n // 8, n // 8, n) for n in range(16)] * 2  # thread n + 16 shares core n


def test_a_cpu_is_a_physical_core(tmp_path):
    cpus = detect_cpus(machine(tmp_path, TWO_SOCKETS), range(32))
    assert (cpus.name, cpus.resources, cpus.threads) == ("Some CPU", "2x8 cpus", 16)
    assert cpus.sockets == (tuple(range(8)), tuple(range(8, 16)))
    assert cpus.cores[3] == {3, 19}


def test_only_the_affinity_mask_counts(tmp_path):
    cpus = detect_cpus(machine(tmp_path, TWO_SOCKETS), [0, 16, 17, 9])
    assert (cpus.sockets, cpus.resources) == (((0, 17), (9,)), "1x1 1x2 cpus")


def test_numa_nodes_within_a_package_are_sockets(tmp_path):
    places = [(min(n // 2, 5), 0, n) for n in range(16)]
    assert detect_cpus(machine(tmp_path, places), range(16)).resources == "5x2 1x6 cpus"


def test_packages_are_sockets_with_numa_off(tmp_path):
    places = [(0, n % 2, n) for n in range(4)]
    assert detect_cpus(machine(tmp_path, places), range(4)).sockets == ((0, 2), (1, 3))


def test_a_hidden_topology_is_one_socket(tmp_path):
    assert detect_cpus(machine(tmp_path, []), range(4)).resources == "1x4 cpus"


@pytest.mark.parametrize("cgroup", [V1, V2])
def test_a_quota_limits_the_threads(cgroup, tmp_path):
    assert detect_cpus(machine(tmp_path, TWO_SOCKETS, cgroup), range(32)).threads == 3


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("all", "all"),
        ("4", "4 compact"),
        (" 04\tcompact!\r\n", "4 compact!"),
        ("8  scatter", "8 scatter"),
    ],
)
def test_requests(text, meant):
    assert checked_request(text) == meant


@pytest.mark.parametrize(
    "text",
    ["", "0", "00 scatter", "-1", "1.5", "\u0664", "compact", "all scatter", "4 scatter!", "4 4"],
)
def test_anything_else_shows_the_grammar(text):
    with pytest.raises(ValueError, match="positive count"):
        checked_request(text)


@given(st.lists(st.sampled_from(["all", "compact", "!", "scatter", " ", "0", "7" * 9]) | st.text()))
def test_any_text_is_a_request_or_shows_the_grammar(words):
    try:
        request = checked_request("".join(words))
    except ValueError as error:
        assert str(error) == GRAMMAR
    else:
        assert checked_request(request) == request


def test_descriptions():
    assert describe_request("4 compact", True) == "4 compact [pin]"
    assert describe_request(None, False) is None
    assert describe_cpus([8, 0, 1, 2, 3, 10, 11]) == "0-3,8,10-11"
    assert describe_cpus(()) is None
