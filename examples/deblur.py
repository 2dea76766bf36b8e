"""Deblurring an image under total variation, with its pixels kept between 0 and 1.

Run it with ``python -m examples.deblur``.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from matplotlib.figure import Figure

import jaxreg as jr

SIDE = 64
BLUR = scipy.ndimage.gaussian_filter1d(np.eye(SIDE), 2.0, axis=0)  # of one axis, as a matrix


def loss(image, seen):
    return jnp.sum((BLUR @ image @ BLUR.T - seen) ** 2) / 2


def main(file=Path("build/deblur.png")):
    row, column = np.mgrid[:SIDE, :SIDE]
    truth = 0.5 * ((abs(row - 24) < 14) & (abs(column - 22) < 12))
    truth[np.hypot(row - 42, column - 42) < 13] = 1
    truth[8:12, 42:58] = truth[16:20, 42:58] = 0.8
    seen = BLUR @ truth @ BLUR.T + 0.02 * np.random.default_rng(0).normal(size=truth.shape)

    variation = jr.total_variation(axis=(0, 1))
    found = jr.minimize(loss, seen, seen, penalty=0.002 * variation + jr.box(0, 1))

    images = {"truth": truth, "blurred, with noise": seen, "restored": found.params}
    errors = jax.tree.map(lambda image: np.sqrt(np.mean((image - truth) ** 2)), images)
    figure = Figure((8, 3), layout="constrained")
    for ax, (name, image) in zip(figure.subplots(1, 3), images.items(), strict=True):
        ax.imshow(image, cmap="gray", vmin=0, vmax=1)
        ax.set(title=name, xticks=[], yticks=[], xlabel=f"error {errors[name]:.3f}")
    file.parent.mkdir(exist_ok=True)
    figure.savefig(file)
    print(found)
    return errors


if __name__ == "__main__":
    main()
