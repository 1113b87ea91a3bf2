"""serve.py on the loopback interface, with openpi's own client and with clients that make mistakes."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from helpers import observations, random_checkpoint, random_episode, serving
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import serve
from pipeline import wire
from pipeline.policy import Policy


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.delenv("STVLA_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    random_checkpoint().save(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def seen(tmp_path):
    return observations(random_episode(tmp_path / "a.npz", 4))


def alone(run, seen, seed=0):
    policy = Policy.load(run)
    policy.reset(seed=seed)
    return [policy.act(observation) for observation in seen]


def ask(client, request):
    client.send(request if isinstance(request, str | bytes) else wire.pack(request))
    reply = client.recv()
    return reply if isinstance(reply, str) else wire.unpack(reply)["actions"]


def test_openpis_client_gets_the_policys_actions(run, seen):
    openpi = pytest.importorskip("openpi_client.websocket_client_policy")
    requests = [
        {
            "observation/image": each["images"]["head"],
            "observation/wrist_image": each["images"]["wrist"],
            "observation/state": each["state"].astype(np.float64),
            "prompt": each["instruction"],
        }
        for each in seen
    ]
    with serving(run) as address:
        client = openpi.WebsocketClientPolicy(address)
        about = client.get_server_metadata()
        assert [about[key] for key in ("cameras", "stride", "state_dim", "action_dim")] == [["head", "wrist"], 5, 8, 7]
        with pytest.raises(RuntimeError, match="'reset': true"):
            client.infer(requests[0])
        for _ in range(2):  # the second episode knows nothing of the first
            replies = [client.infer(each | {"reset": np.bool_(d == 0)}) for d, each in enumerate(requests)]
            np.testing.assert_array_equal([reply["actions"] for reply in replies], alone(run, seen))
        client._ws.close()


def test_eight_clients_each_get_what_they_would_get_alone(run, tmp_path):
    episodes = [observations(random_episode(tmp_path / f"{seed}.npz", 5, seed)) for seed in range(8)]
    in_step = threading.Barrier(8, timeout=60)

    def play(seed):
        with connect(address) as client:
            client.recv()
            actions = []
            for decision, observation in enumerate(episodes[seed]):
                in_step.wait()
                actions.append(ask(client, observation | {"reset": decision == 0, "seed": seed}))
            return actions

    with serving(run) as address, ThreadPoolExecutor(8) as pool:
        together = list(pool.map(play, range(8)))
    np.testing.assert_array_equal(together, [alone(run, episodes[seed], seed) for seed in range(8)])


def test_a_bad_request_is_explained_and_changes_nothing(run, seen):
    good = seen[1]
    mistakes = [
        ("hello", "binary msgpack"),
        (b"\xc1", "binary msgpack"),
        (wire.pack(good)[:-9], "binary msgpack"),
        ([1, 2], "not a map"),
        ({}, "has no 'state'"),
        (good | {"reset": "yes"}, "true or false"),
        (good | {"reset": True, "state": [1.0]}, r"shape (1,)"),
        (good | {"reset": True, "instruction": "go " * 300}, "301 tokens"),
        (good | {"state": [[1], [1, 2]]}, "state"),
        (good | {"images": {"head": [[1], []], "wrist": 0}}, "camera 'head'"),
        (good | {"state": {b"__ndarray__": True, b"data": b"12345678", b"dtype": "|O", b"shape": [1]}}, "type object"),
        (good | {"state": {b"__ndarray__": True, b"data": b"1234", b"dtype": "<f4", b"shape": [8]}}, "reshape"),
    ]
    with serving(run) as address, connect(address) as client:
        client.recv()
        actions = [ask(client, seen[0] | {"reset": True})]
        for request, message in mistakes:
            assert message in ask(client, request)
        actions += [ask(client, observation) for observation in seen[1:]]
    np.testing.assert_array_equal(actions, alone(run, seen))


def test_limits_on_size_and_clients(run, seen, monkeypatch):
    monkeypatch.setattr(serve, "MAX_BYTES", 10_000)
    monkeypatch.setattr(serve, "MAX_CLIENTS", 2)
    with serving(run) as address, ExitStack() as stack:
        first, second, third = (stack.enter_context(connect(address)) for _ in range(3))
        assert first.recv() == second.recv()
        with pytest.raises(ConnectionClosed, match="2 clients are connected"):
            third.recv()
        with pytest.raises(ConnectionClosed, match="too big"):
            ask(second, bytes(10_001))
        np.testing.assert_array_equal(ask(first, seen[0] | {"reset": True}), alone(run, seen)[0])


def test_health_is_answered_during_inference_and_a_memory_ends_with_its_connection(run, seen, monkeypatch):
    busy, release, policies, act = threading.Event(), threading.Event(), [], Policy.act_batch

    def slow(policy, observations):
        policies.append(policy)
        busy.set()
        assert release.wait(30)
        return act(policy, observations)

    with serving(run) as address:
        monkeypatch.setattr(Policy, "act_batch", slow)
        with connect(address) as client:
            client.send(wire.pack(seen[0] | {"reset": True}))
            assert busy.wait(30) and len(policies[0].rows) == 1
            health = http.client.HTTPConnection(address.removeprefix("ws://"), timeout=30)
            health.request("GET", "/healthz")
            assert health.getresponse().status == 200
        release.set()
        for _ in range(3000):
            if not policies[0].rows or threading.Event().wait(0.01):
                break
        assert not policies[0].rows


def test_a_key_is_demanded_off_loopback_and_checked_where_it_is_set(run, monkeypatch):
    with pytest.raises(SystemExit, match="STVLA_API_KEY"):
        serve.main(["--ckpt", str(run), "--host", "0.0.0.0"])
    monkeypatch.setenv("STVLA_API_KEY", "secret")
    right = {"Authorization": "Api-Key secret"}
    with serving(run) as address:
        for options, status in [
            ({}, 401),
            ({"additional_headers": {"Authorization": "Api-Key secre"}}, 401),
            ({"additional_headers": right, "origin": "http://page.invalid"}, 403),
        ]:
            with pytest.raises(InvalidStatus, match=str(status)):
                connect(address, **options)
        with connect(address, additional_headers=right) as client:
            assert wire.unpack(client.recv())["reset_key"] == "reset"
