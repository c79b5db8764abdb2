"""The tree of relays: its shape, and its work among threads that play the ranks."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zeroshard._engine.schedule import Ask, Card, Request, connect, ranks_in
from zeroshard._engine.schedule.protocol import Up, encode
from zeroshard._engine.schedule.relay import FAN_OUT, Tree


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=70), st.randoms(use_true_random=True), st.booleans())
def test_every_rank_reaches_rank_0_through_few_relays_that_each_have_few_peers(sizes, rng, shuffled):
    hosts = [f"host {host}" for host, size in enumerate(sizes) for _ in range(size)]
    if shuffled:
        rng.shuffle(hosts)
    tree = Tree(hosts)
    assert max(Counter(tree.parents).values()) <= 2 * FAN_OUT
    paths = [tree.relays_of(rank) for rank in range(len(hosts))]
    for rank, path in enumerate(paths):
        assert hosts[path[0]] == hosts[rank] and path[-1] == 0 and len(path) <= 4
    for leader in tree.leaders:
        assert ranks_in(tree.below[leader]) == [rank for rank, path in enumerate(paths) if leader in path]


SIZE = 20


@pytest.fixture
def links():
    ports, barrier = [None] * SIZE, Barrier(SIZE)
    cards = [Card(f"secret-{rank}", "host", []) for rank in range(SIZE)]

    def join(rank):
        def trade(port):
            ports[rank] = port
            barrier.wait(30)
            return ports

        return connect(cards, rank, list(range(SIZE)), trade, 30)

    with ThreadPoolExecutor(SIZE) as threads:
        links = list(threads.map(join, range(SIZE)))
    for link in links:
        link.main.socket.settimeout(30)
    yield links
    for link in links:
        link.main.socket.close()
        link.monitor.socket.close()


def next_message(link):
    while not (packets := link.main.receive()):
        pass
    return json.loads(packets[0][2])


def test_a_meeting_goes_up_and_down_the_tree(links):
    for rank, link in enumerate(links):
        link.main.send((1 << rank, Up.ASK, encode({"request": vars(Request(Ask.MEET, (), "", note=rank == 17))})))
    for link in links:
        assert next_message(link)["response"]["notes"] == [[2**SIZE - 1 - 2**17, False], [2**17, True]]


def test_all_hear_of_a_rank_that_dies_below_another_relay(links):
    links[17].monitor.socket.close()
    assert all(next_message(link)["fail"].startswith("Rank 17 died") for link in links)
