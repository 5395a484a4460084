from itertools import accumulate, combinations, pairwise

from hypothesis import given
from hypothesis import strategies as st

from cake.cluster.cpus import allocate, share


@st.composite
def machines(draw):
    """Sockets of any sizes with their CPUs numbered in any order, the taken ones, and a count."""
    sizes = draw(st.lists(st.integers(1, 8), min_size=1, max_size=5))
    numbers = draw(st.permutations(range(sum(sizes))))
    sockets = [numbers[a:z] for a, z in pairwise([0, *accumulate(sizes)])]
    return sockets, draw(st.sets(st.sampled_from(numbers))), draw(st.integers(1, len(numbers) + 1))


def without(sockets, taken):
    return [set(socket) - set(taken) for socket in sockets]


def spanned(sockets, cpus):
    return sum(bool(set(socket) & set(cpus)) for socket in sockets)


def fewest(sockets, count):
    """By trying every choice of sockets."""
    choices = (some for n in range(len(sockets) + 1) for some in combinations(sockets, n))
    return next((len(some) for some in choices if sum(map(len, some)) >= count), None)


@given(machines(), st.sampled_from(["compact", "compact!", "scatter"]))
def test_a_grant_is_that_many_free_cpus(machine, policy):
    sockets, taken, count = machine
    free, cpus = set().union(*without(sockets, taken)), allocate(sockets, taken, count, policy)
    if cpus is None:
        assert count > len(free) or policy == "compact!"
    else:
        assert len(cpus) == len(set(cpus) & free) == count


@given(machines())
def test_compact_spans_as_few_sockets_as_the_free_cpus_allow(machine):
    sockets, taken, count = machine
    cpus = allocate(sockets, taken, count, "compact")
    assert (cpus and spanned(sockets, cpus)) == fewest(without(sockets, taken), count)


@given(machines())
def test_strict_compact_waits_for_the_fewest_that_the_hardware_has(machine):
    sockets, taken, count = machine
    best, cpus = fewest(sockets, count), allocate(sockets, taken, count, "compact!")
    expected = best if fewest(without(sockets, taken), count) == best else None
    assert (cpus and spanned(sockets, cpus)) == expected


@given(machines())
def test_scatter_spreads_evenly_over_as_many_sockets_as_it_can(machine):
    sockets, taken, count = machine
    free = without(sockets, taken)
    if cpus := allocate(sockets, taken, count, "scatter"):
        assert spanned(sockets, cpus) == min(count, sum(map(bool, free)))
        most = max(len(socket & set(cpus)) for socket in free)
        assert all(len(socket & set(cpus)) >= min(most - 1, len(socket)) for socket in free)


@given(machines())
def test_all_waits_for_every_cpu(machine):
    sockets, taken, _ = machine
    every = tuple(range(sum(map(len, sockets))))
    assert allocate(sockets, taken, None, "all") == (None if taken else every)


def test_small_requests_leave_whole_sockets_for_large_ones():
    sockets = [range(4), range(4, 8)]
    assert allocate(sockets, {4}, 2, "compact") == (5, 6)
    assert allocate(sockets, {0, 4}, 4, "compact") == (1, 5, 6, 7)
    assert allocate(sockets, {0, 4}, 4, "compact!") is None
    assert allocate((), (), None, "all") is None


@given(st.integers(1, 20), st.integers(1, 20))
def test_shares_are_even_and_overlap_only_if_they_must(count, sharers):
    parts = [list(share(range(count), index, sharers)) for index in range(sharers)]
    assert {cpu for part in parts for cpu in part} == set(range(count))
    assert sum(map(len, parts)) == max(count, sharers)
    assert 1 <= min(map(len, parts)) >= max(map(len, parts)) - 1
