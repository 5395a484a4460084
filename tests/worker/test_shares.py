from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.cluster.cpus import Claim
from cake.host.cpus import Cpus
from cake.service.settings import UsageError
from cake.worker.shares import Holder, offer_cpus, share_of

CORES = {cpu: frozenset({cpu, cpu + 8}) for cpu in range(8)}
MACHINE = Cpus("", CORES, ((0, 1, 2, 3), (4, 5, 6, 7)), 8)


def test_what_a_daemon_offers():
    assert offer_cpus(MACHINE, None, False) == MACHINE
    assert offer_cpus(MACHINE, "4", False).resources == "1x4 cpus"
    assert offer_cpus(MACHINE, "3 scatter", True).sockets == ((0, 1), (4,))
    assert offer_cpus(replace(MACHINE, threads=3), "all", False).resources == "1x3 cpus"
    with pytest.raises(UsageError, match="only 3 CPUs"):
        offer_cpus(replace(MACHINE, threads=3), "4", False)


@given(st.sets(st.integers(0, 7), min_size=1, max_size=7), st.lists(st.booleans(), max_size=9))
def test_the_models_that_compute_divide_the_rest(owned, busy):
    owner = Holder(Claim("owner", tuple(sorted(owned)), pin=True))
    sharers = [Holder(Claim(str(n), pin=True), busy=flag) for n, flag in enumerate(busy)]
    shares = [share_of(one, [owner, *sharers], MACHINE) for one in sharers if one.busy]
    assert share_of(owner, [owner, *sharers], MACHINE).cpus == owner.claim.cpus
    if shares:
        assert {cpu for share in shares for cpu in share.cpus} == CORES.keys() - owned
        assert sum(share.threads for share in shares) == max(8 - len(owned), len(shares))


def test_unpinned_stages_keep_off_the_whole_of_a_pinned_core():
    holders = [Holder(Claim("a", (0, 1), pin=True)), Holder(Claim("b", (2,))), Holder(Claim("c"))]
    _, own, shared = (share_of(holder, holders, MACHINE) for holder in holders)
    assert (own.threads, shared.threads) == (1, 5)
    assert set(own.cpus) == set(shared.cpus) == set(range(16)) - {0, 1, 8, 9}


def test_a_draft_model_and_a_card_take_no_share_away():
    holders = [Holder(Claim("a"), busy=True), Holder(Claim("a"), busy=True)]
    holders.append(Holder(Claim("b"), on_card=True, busy=True))
    assert [share_of(holder, holders, MACHINE).threads for holder in holders[:2]] == [8, 8]


def test_a_daemon_can_pin_every_stage():
    holder = Holder(Claim("a"))
    share = share_of(holder, [holder], offer_cpus(MACHINE, "2 scatter", True))
    assert (share.cpus, share.pinned) == ((0, 4), True)
