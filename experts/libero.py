"""The experts of LIBERO and LIBERO-Mem."""

from collections.abc import Iterator

import numpy as np

from simulators.libero import Libero
from simulators.libero_mem import LiberoMem

OPEN, CLOSED = -1.0, 1.0


def toward(env: Libero, goal: np.ndarray, gripper: float) -> np.ndarray:
    # A proportional controller, slowed as a whole so that it keeps to a straight line. The hand never turns.
    velocity = 16 * (goal - env.sensors["robot0_eef_pos"])
    return np.array([*velocity / max(1, np.abs(velocity).max() / 0.9), 0, 0, 0, gripper])


def go(env: Libero, goal: np.ndarray, gripper: float, within: float) -> Iterator[np.ndarray]:
    while np.linalg.norm(goal - env.sensors["robot0_eef_pos"]) > within:
        yield toward(env, goal, gripper)


def bounding_box(env: Libero, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest corner of an object. LIBERO builds every collision shape out of boxes."""
    sim = env.world.sim
    boxes = [sim.model.geom_name2id(geom) for geom in env.world.objects_dict[name].contact_geoms]
    # A box with half-sizes s and rotation R reaches |R| s from its centre, along each axis of the world.
    reach = np.einsum("nij,nj->ni", np.abs(sim.data.geom_xmat[boxes].reshape(-1, 3, 3)), sim.model.geom_size[boxes])
    centres = sim.data.geom_xpos[boxes]
    return (centres - reach).min(axis=0), (centres + reach).max(axis=0)


def pick_and_place(env: Libero) -> Iterator[np.ndarray]:
    """Puts one item of libero_object into the basket."""
    item, basket = env.world.obj_of_interest
    low, high = bounding_box(env, item)
    grasp = (low + high) / 2
    grasp[2] = max(high[2] - 0.025, low[2] + 0.012)  # near its top, or as low as the fingers go if it is flat
    if high[0] - low[0] > 0.07:  # a long item is held near the robot's end, or the hand would land on its neighbour
        grasp[0] -= 0.02
    low, high = bounding_box(env, basket)
    drop = np.array([*(low + high)[:2] / 2, max(grasp[2] + 0.05, high[2] - 0.02)])  # the palm stays above the rim
    carry_height = grasp[2] + high[2] + 0.05  # the item's underside clears the basket's rim
    hover = np.array([grasp[0] - 0.02, grasp[1], max(grasp[2] + 0.08, 0.16)])  # short, as the arm swings on a little

    yield from go(env, hover, OPEN, within=0.02)
    yield from go(env, grasp, OPEN, within=0.01)
    yield from (toward(env, grasp, CLOSED) for _ in range(10))  # the fingers take half a second to close
    yield from go(env, np.array([*grasp[:2], carry_height]), CLOSED, within=0.04)
    yield from go(env, np.array([*drop[:2], carry_height]), CLOSED, within=0.025)
    yield from go(env, drop, CLOSED, within=0.02)
    yield from (toward(env, drop, OPEN) for _ in range(12))


def move_bowl(env: LiberoMem, bowl: str, plate: str) -> Iterator[np.ndarray]:
    """Lifts a bowl by its rim, and sets it down in the middle of a plate, which may be the one that it came from."""

    def centre(name: str) -> np.ndarray:
        return np.mean(bounding_box(env, name), axis=0)

    _, high = bounding_box(env, bowl)
    # The fingers close along y. Hold the side of the rim that is away from the cabinet, which the palm would hit.
    grasp = np.array([centre(bowl)[0], centre(bowl)[1] + 0.045, high[2] - 0.032])
    if np.linalg.norm(grasp - env.sensors["robot0_eef_pos"]) > 0.03:  # it is there already when it repeats itself
        yield from go(env, env.sensors["robot0_eef_pos"].clip([-1, -1, grasp[2] + 0.06], 2), OPEN, within=0.02)
        yield from go(env, grasp + (0, 0, 0.07), OPEN, within=0.02)
    yield from go(env, grasp, OPEN, within=0.012)
    yield from (toward(env, grasp, CLOSED) for _ in range(10))
    yield from (toward(env, grasp + (0, 0, 0.11), CLOSED) for _ in range(14))  # long enough to count as a lift
    if centre(bowl)[2] < high[2]:  # it slipped out: let go, and the caller tries again
        yield from (toward(env, grasp + (0, 0, 0.07), OPEN) for _ in range(8))
        return

    def hand_for(place: np.ndarray) -> np.ndarray:  # where the hand must be, for the bowl to be above `place`
        return np.array([*(place + env.sensors["robot0_eef_pos"] - centre(bowl))[:2], grasp[2]])

    yield from go(env, hand_for(centre(plate)) + (0, 0, 0.11), CLOSED, within=0.02)
    while not env.holds(["on", bowl, plate]):
        yield toward(env, hand_for(centre(plate)) - (0, 0, 0.01), CLOSED)
    yield from (toward(env, env.sensors["robot0_eef_pos"], OPEN) for _ in range(9))


def move_bowls(env: LiberoMem) -> Iterator[np.ndarray]:
    """Works through the subgoals, and then rests: stopping is part of these tasks."""
    while subgoals := env.subgoals.next():
        yield from move_bowl(env, *subgoals[0][1:])
    # Up, and then aside. Right above a bowl, resting would look just like being about to grasp it.
    above = env.sensors["robot0_eef_pos"] + (0, 0, 0.1)
    yield from go(env, above, OPEN, within=0.03)
    yield from (toward(env, above + (0.06, 0.1, 0), OPEN) for _ in range(35))
