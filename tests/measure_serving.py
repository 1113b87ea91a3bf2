"""A benchmark, and no test: the server's memory and overhead, and the timing of the robot's command stream.

`python tests/measure_serving.py` takes about three minutes. The robot is the tests' stand-in, in this process.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import agibot_gdk
import numpy as np
from helpers import ROOT, random_checkpoint
from test_robot import START, ramp, scripted
from websockets.sync.client import connect

import robot_g2
from pipeline import wire
from pipeline.preprocess import Normaliser
from pipeline.robot.motion import Stream
from pipeline.robot.remote import Remote

SECONDS = 10  # of motion, for each delay


def resident_mib(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096 / 2**20


def server(folder):
    random_checkpoint().save(folder)
    images = dict.fromkeys(["head", "wrist"], np.zeros((256, 256, 3), np.uint8))
    request = {"images": images, "state": np.zeros(8), "instruction": "stop"}
    process = subprocess.Popen(
        [sys.executable, ROOT / "serve.py", "--ckpt", folder, "--port", "0"], stdout=subprocess.PIPE, text=True
    )
    try:
        address, overheads = process.stdout.readline().split()[-1], []

        def episode(decisions):
            with connect(address, compression=None, proxy=None) as socket:
                socket.recv()
                for decision in range(decisions):
                    started = time.perf_counter()
                    socket.send(wire.pack(request | {"reset": decision == 0}))
                    inside = wire.unpack(socket.recv())["server_timing"]["infer_ms"]
                    overheads.append((1000 * (time.perf_counter() - started) - inside, inside))
                    if decisions > 1 and decision % 2000 == 1999:
                        ms = np.median(overheads[-200:], axis=0)[1]
                        print(f"after {decision + 1} requests: {resident_mib(process):.0f} MiB, {ms:.1f} ms each")

        episode(200)
        print(
            f"after the first 200 requests: {resident_mib(process):.0f} MiB, {np.median(overheads, 0)[1]:.1f} ms each"
        )
        episode(10_000)
        for number in range(1, 1001):
            episode(1)
            if number % 250 == 0:
                print(f"after {number} reconnections: {resident_mib(process):.0f} MiB")
        print(f"the connection adds {np.median(overheads, axis=0)[0]:.1f} ms to a request")
    finally:
        process.terminate()


def stream(folder):
    _, pre, _ = checkpoint = random_checkpoint()
    ranges = Normaliser([-0.785] * 16, [0] * 16)
    checkpoint._replace(preprocessor=replace(pre, state=ranges, action=ranges)).save(folder)
    about = {"bench": "g2", "cameras": ["top_head", "hand_left", "hand_right"], "stride": 15, "horizon": 30, "fps": 30}
    for delay in (0.05, 0.2, 1):
        agibot_gdk.world = world = agibot_gdk.World(sizes=((640, 400), (1280, 1056), (1280, 1056)))

        def answer(*arguments, delay=delay):
            time.sleep(delay)
            return ramp(*arguments)

        with (
            scripted(folder, answer, **about) as address,
            closing(Remote(address)) as policy,
            robot_g2.connected(about["cameras"]) as robot,
        ):
            policy.use_units(robot, None, None)
            robot_g2.act(Stream(robot, speed=1, live=True), policy, "go", SECONDS, lambda: False, [])
        times, joint = np.array([(when, positions[7]) for when, positions in world.commands]).T
        gaps, still = 1000 * np.diff(times), np.diff(joint[joint > START[7]]) == 0
        pauses = np.count_nonzero(np.diff(still.astype(int)) > 0)
        print(
            f"delay {1000 * delay:.0f} ms: interval {np.median(gaps):.1f} ms, 99th percentile "
            f"{np.quantile(gaps, 0.99):.1f}, longest {gaps.max():.1f}; {pauses} pauses, {still.mean():.0%} of the time"
        )


if __name__ == "__main__":
    for measure in (stream, server):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder))
