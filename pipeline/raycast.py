"""A ray caster for boxes, balls and upright cylinders: all the rendering that the built-in world needs.

A ray is origin + t * direction. It is inside a convex solid for one interval of t, and what a pixel shows is the
solid whose interval starts first. Arrays of rays are (3, R), with axis 0 being x, y and z. z points up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Vector = Sequence[float] | np.ndarray

# A round shape is its bounding box, cut down to where the squared offsets along these axes add up to at most radius^2.
BOX, CYLINDER, BALL = (0, 0, 0), (1, 1, 0), (1, 1, 1)
SUN = np.array([[-0.36], [-0.48], [0.8]], np.float32)  # the unit vector towards the light
SKY = (0.88, 0.91, 0.95)
FAR = 2.0  # the depth of the sky, in metres


class Solid(NamedTuple):
    centre: Vector
    half: Vector  # half of its size along each axis
    colour: Vector  # RGB, from 0 to 1
    shape: Vector = BOX


class Camera(NamedTuple):
    position: Vector
    target: Vector
    degrees: float  # the field of view

    def rays(self, pixels: int) -> np.ndarray:
        """One direction per pixel, row by row. Each goes 1 along the line of sight, which makes t the depth."""
        forward = np.subtract(self.target, self.position)
        forward = forward / np.linalg.norm(forward)
        right = np.array([forward[1], -forward[0], 0]) / np.hypot(*forward[:2])
        ticks = np.tan(np.radians(self.degrees / 2)) * ((2 * np.arange(pixels) + 1) / pixels - 1)
        down = np.cross(forward, right)
        grid = forward[:, None, None] + down[:, None, None] * ticks[:, None] + right[:, None, None] * ticks
        return grid.reshape(3, -1).astype(np.float32)


def entry(solid: Solid, origin: np.ndarray, direction: np.ndarray, inverse: np.ndarray) -> np.ndarray:  # -> (R,)
    """The t at which each ray enters the solid; infinite if it misses. `inverse` is 1 / direction."""
    centre, half, _, shape = np.array(solid, np.float32)[:, :, None]
    offset = origin - centre
    # Along each axis the ray is between the box's two faces for an interval. It is in the box where all three overlap.
    middle, reach = -offset * inverse, half * np.abs(inverse)
    enter, leave = (middle - reach).max(axis=0), (middle + reach).min(axis=0)
    if shape.any():  # |offset + t direction|^2 = radius^2 is a quadratic in t, with the ray inside between its roots
        a, b, c = ((shape * u * v).sum(axis=0) for u, v in [(direction,) * 2, (offset, direction), (offset,) * 2])
        root = np.sqrt(np.maximum(b * b - a * (c - half[0] ** 2), 0))  # no roots: an empty interval
        enter, leave = np.maximum(enter, (-b - root) / a), np.minimum(leave, (-b + root) / a)
    return np.where((enter < leave) & (enter > 0), enter, np.inf)


def render(solids: Sequence[Solid], camera: Camera, pixels: int, light: Vector) -> tuple[np.ndarray, np.ndarray]:
    """The picture (pixels, pixels, 3) uint8, and its depth (pixels, pixels) in metres. `light` is the lamp's colour."""
    origin, direction = np.array(camera.position, np.float32)[:, None], camera.rays(pixels)
    inverse = 1 / np.where(direction == 0, np.float32(1e-9), direction)
    entries = np.stack([entry(solid, origin, direction, inverse) for solid in solids])
    depth = np.minimum(entries.min(axis=0), FAR)
    centre, half, colour, shape = np.array(solids, np.float32).transpose(1, 2, 0).take(entries.argmin(axis=0), axis=2)

    # The surface's normal. In units of the half-size, the face that was hit is the axis along which the point is at 1.
    point = origin + depth * direction
    local = (point - centre) / half
    normal = np.where(shape > 0, local, np.sign(local) * (np.abs(local) > 0.9999))
    normal = np.where((shape[2] == 0) & (local[2] > 0.9999), np.array([[0], [0], [1]], np.float32), normal)  # flat tops
    normal /= np.linalg.norm(normal, axis=0) + 1e-9

    # A point is in shadow if a second ray, from it towards the sun, meets anything.
    lit = np.all([np.isinf(entry(solid, point + 1e-4 * normal, SUN, 1 / SUN)) for solid in solids], axis=0)
    brightness = 0.6 + 0.08 * normal[2] + 0.4 * lit * np.maximum((SUN * normal).sum(axis=0), 0)
    picture = np.where(depth[:, None] < FAR, (colour * brightness).T, SKY) * np.asarray(light)
    return (255 * picture.clip(0, 1)).astype(np.uint8).reshape(pixels, pixels, 3), depth.reshape(pixels, pixels)
