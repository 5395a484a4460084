"""Clients that stream, wait for whole answers, hang up and read slowly, and judge what they get."""

import random
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from tests.soak.checks import Stream, check_whole

HANG_SECONDS = 240  # far beyond any healing, even on a busy machine
_HABITS = {"stream": 5, "whole": 2, "hang up": 2, "slow": 1}
_THINKING_SECONDS = 3  # at most, between one client's requests
_TIDE_SECONDS, _LULL_SECONDS = (
    31,
    7,
)  # in a lull nobody asks, so that faults also find a job running
_SMALL_WINDOW = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)]  # so a slow reader is felt


class Clients:
    def __init__(self, cluster, questions, rng, count):
        self._cluster, self._questions = cluster, questions
        self._rngs = [random.Random(rng.random()) for _ in range(count)]
        self._lock, self._tasks = threading.Lock(), []
        self._stopping, self._abandoned = threading.Event(), False
        self.outcomes, self.open = Counter(), 0
        self.longest = 0.0  # of the requests that were not read slowly

    @contextmanager
    def asking(self):
        """At the block's end, each client goes on until it has had one more whole answer."""
        self._stopping.clear()
        pool = ThreadPoolExecutor(len(self._rngs))
        self._tasks = [pool.submit(self._keep_asking, rng) for rng in self._rngs]
        try:
            yield
            self._stopping.set()
            for task in self._tasks:
                task.result()
        except BaseException:
            self._abandoned = True
            raise
        finally:
            pool.shutdown(wait=False)

    def check(self):
        for task in self._tasks:
            if task.done():
                task.result()

    def _keep_asking(self, rng):
        transport = httpx.HTTPTransport(verify=False, socket_options=_SMALL_WINDOW)
        options = {"base_url": self._cluster.url, "timeout": HANG_SECONDS, "transport": transport}
        with self._cluster.home.entered(), httpx.Client(**options) as client:
            while not self._stopping.wait(rng.uniform(0, _THINKING_SECONDS)):
                if self._abandoned:
                    return
                if time.monotonic() % _TIDE_SECONDS > _LULL_SECONDS:
                    self._ask(client, rng, *rng.choices(list(_HABITS), _HABITS.values()))
            deadline = time.monotonic() + HANG_SECONDS
            while not self._abandoned and (outcome := self._ask(client, rng, "stream")) != "right":
                assert time.monotonic() < deadline, f"the cluster did not heal: {outcome}"
                time.sleep(1)

    def _ask(self, client, rng, habit):
        question, began = rng.choice(self._questions), time.monotonic()
        with self._lock:
            self.open += 1
        try:
            outcome = self._follow(client, question, habit, rng.random())
        except httpx.TimeoutException:
            raise AssertionError(f"a request hung: {question}") from None
        except httpx.TransportError as error:
            assert self._cluster.restarted_since(began), f"a connection broke: {error!r}"
            outcome = "not connected" if isinstance(error, httpx.ConnectError) else "broken off"
        with self._lock:
            self.open -= 1
            self.outcomes[outcome] += 1
            if habit != "slow":
                self.longest = max(self.longest, time.monotonic() - began)
        return outcome

    def _follow(self, client, question, habit, chance):
        body, deadline = question.body | {"stream": habit != "whole"}, time.monotonic()
        with client.stream("POST", question.path, json=body) as response:
            if response.status_code != 200 or habit == "whole":
                response.read()
                if response.status_code == 503:
                    return "refused with 503"
                assert response.status_code == 200, response.text
                check_whole(response.json(), question.answer)
                return "right"
            stream, midway = Stream(question.answer), int(chance * 30)
            for number, line in enumerate(response.iter_lines()):
                assert time.monotonic() < deadline + HANG_SECONDS, f"a stream hung: {question}"
                stream.read(line)
                if number == midway and habit == "hang up":
                    return "hung up"
                if number == midway and habit == "slow":
                    self._stopping.wait(12 * chance)
            if error := stream.end():
                assert "the server failed" not in error["message"], error
                return "ended with an error"
            return "right"
