"""Serve a checkpoint over openpi's websocket protocol.

    python serve.py --ckpt runs/g2-paper-1

The server greets, and then answers each observation with a chunk of actions. Every connection has its own memory.
That protocol knows no episodes, and a bank that carried over would spoil them silently. So we add one key: the
first request of each episode has "reset": true.
"""

import hmac
import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import numpy as np
import tyro
from websockets import ConnectionClosed, Request, Response
from websockets.sync.server import Server, ServerConnection, serve

from pipeline import wire
from pipeline.checkpoint import Checkpoint, fingerprint
from pipeline.errors import UserError, short_errors
from pipeline.policy import Observation, Policy
from pipeline.prompt import PromptFormat

MAX_BYTES = 64 * 2**20  # per request. The G2's three cameras at full size take 9 MB.
MAX_CLIENTS = 64  # at a time. At the paper's size, each one's memory takes over 200 MB.
OPENPI_CAMERAS = ("observation/image", "observation/wrist_image")  # its names on LIBERO


@dataclass(frozen=True)
class Options:
    """Serve a checkpoint over openpi's websocket protocol. Set STVLA_API_KEY to demand that key of clients."""

    ckpt: str
    """The folder that train.py printed, a hub id that holds its files, or a released pi0.5 fine-tune."""
    host: str = "127.0.0.1"
    """Any address that other machines can reach needs STVLA_API_KEY."""
    port: int = 8000
    """0 takes any free one."""
    compile: bool = False
    """For a GPU: wait for torch.compile before listening, and then make each decision as one CUDA graph."""
    prompt: PromptFormat | None = None
    """For a released pi0.5, as in eval.py."""
    tokenizer: str | None = None
    """For a released pi0.5, as in eval.py."""


def greeting(checkpoint: Checkpoint, sha256: str) -> dict[str, Any]:
    pre, training = checkpoint.preprocessor, checkpoint.training
    return {
        "cameras": pre.cameras,
        "stride": pre.stride,  # execute this many actions of each chunk, and then ask again
        "horizon": pre.config.expert.horizon,
        "state_dim": len(pre.state.low),
        "action_dim": len(pre.action.low),
        "reset_key": "reset",
        "checkpoint_sha256": sha256,
        "state_range": [pre.state.low, pre.state.high],  # in the training data, which shows the units
        "action_range": [pre.action.low, pre.action.high],
        "delta": pre.delta,  # the ranges of these values are those of offsets. The actions that we send are absolute.
        **{key: training.get(key) for key in ("bench", "fps", "instructions", "start_state")},
    }


def observation_in(request: dict[str, Any], cameras: Sequence[str]) -> Observation:
    """Our own layout, or openpi's flat one."""
    flat = {camera: request[key] for camera, key in zip(cameras, OPENPI_CAMERAS, strict=False) if key in request}
    flat |= {camera: request[f"observation/{camera}"] for camera in cameras if f"observation/{camera}" in request}
    aliases = {"state": "observation/state", "instruction": "prompt"}
    return {"images": flat} | {ours: request[theirs] for ours, theirs in aliases.items() if theirs in request} | request


class Service:
    """Each connection has a thread that waits for it. One further thread runs the model, a request at a time."""

    def __init__(self, policy: Policy, hello: dict[str, Any], api_key: str | None) -> None:
        self.policy, self.hello, self.api_key = policy, hello, api_key
        self.model_thread, self.seats = ThreadPoolExecutor(1), threading.Semaphore(MAX_CLIENTS)

    def warm_up(self) -> None:
        """The first decisions are slow, and a robot must not be the one to wait for them."""
        images = dict.fromkeys(self.hello["cameras"], np.zeros((64, 64, 3), np.uint8))
        request = {"images": images, "state": self.hello["state_range"][0], "instruction": "warm up"}
        for first in (True, False):
            self.model_thread.submit(self.decide, "warm-up", wire.pack(request | {"reset": first})).result()
        del self.policy.rows["warm-up"]

    def admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self.api_key and not hmac.compare_digest(given, f"Api-Key {self.api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header Authorization: Api-Key KEY\n")
        return None

    def decide(self, client: object, message: str | bytes) -> bytes:
        started = time.perf_counter()
        try:
            request = wire.unpack(message)  # type: ignore[arg-type]
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"the request could not be read ({error!r}). Send one binary msgpack map.") from None
        if not isinstance(request, dict):
            raise UserError("the request is not a map. Send the observation as one.")
        reset, seed = request.get("reset", False), request.get("seed", 0)
        if type(reset) is not bool or type(seed) is not int:
            raise UserError("'reset' must be true or false, and 'seed' a whole number.")
        if not reset and client not in self.policy.rows:
            raise UserError("this policy has a memory. Add 'reset': true to the first request of every episode.")
        observation = observation_in(request, self.hello["cameras"])
        self.policy.check(observation)  # before the reset, so that a refused request changes nothing
        if reset:
            self.policy.reset(client, seed)
        actions = self.policy.act_batch({client: observation})[client]
        return wire.pack({"actions": actions, "server_timing": {"infer_ms": 1000 * (time.perf_counter() - started)}})

    def talk(self, connection: ServerConnection) -> None:
        if not self.seats.acquire(blocking=False):
            connection.close(1013, f"{MAX_CLIENTS} clients are connected already. Close one, or start another server.")
            return
        try:
            with suppress(ConnectionClosed):
                connection.send(wire.pack(self.hello))
                for message in connection:
                    try:
                        connection.send(self.model_thread.submit(self.decide, connection.id, message).result())
                    except UserError as error:
                        connection.send(f"error: {error}")  # openpi's clients take any text for an error
        finally:
            self.model_thread.submit(self.policy.rows.pop, connection.id, None)
            self.seats.release()


def start(options: Options) -> Server:
    """A server that is warm and has its port. It answers once `serve_forever` is called."""
    api_key = os.environ.get("STVLA_API_KEY")
    if not 0 <= options.port < 2**16:
        raise UserError(f"--port must be from 0 to 65535, not {options.port}.")
    family, *_, address = socket.getaddrinfo(options.host or "0.0.0.0", options.port, type=socket.SOCK_STREAM)[0]
    if not api_key and not ipaddress.ip_address(address[0]).is_loopback:
        raise UserError(
            f"other machines can reach {address[0]}. Set STVLA_API_KEY to a secret, here and at the client."
        )
    checkpoint = Checkpoint.load(options.ckpt, prompt=options.prompt, tokenizer=options.tokenizer)
    service = Service(
        Policy(checkpoint, compile=options.compile), greeting(checkpoint, fingerprint(options.ckpt)), api_key
    )
    service.warm_up()
    logging.getLogger("websockets").addHandler(logging.NullHandler())  # a client that hangs up is no news
    return serve(
        service.talk,
        sock=socket.create_server((str(address[0]), options.port), family=family),
        process_request=service.admit,
        origins=[None],  # a web page in a browser on this machine could otherwise connect
        compression=None,
        max_size=MAX_BYTES,
        max_queue=1,
    )


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv, config=(tyro.conf.FlagCreatePairsOff,))
    with start(options) as server:
        print(f"Serving {options.ckpt} at ws://{options.host}:{server.socket.getsockname()[1]}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
