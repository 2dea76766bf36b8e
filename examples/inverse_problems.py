"""Three inverse problems: undersampled MRI, compressed sensing and matrix completion.

Run it with ``python -m examples.inverse_problems``.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import scipy.fft
from matplotlib.figure import Figure
from scipy.sparse.linalg import LinearOperator

import jaxreg as jr

# Each ellipse's brightness, its centre and its half axes.
ELLIPSES = [
    (1.0, 0, 0, 0.7, 0.9),
    (-0.7, 0, 0.02, 0.64, 0.84),
    (-0.2, 0.22, 0, 0.12, 0.32),
    (-0.2, -0.22, 0, 0.16, 0.4),
    (0.3, 0, -0.4, 0.2, 0.22),
    (0.4, 0, 0.55, 0.06, 0.05),
    (0.3, -0.15, 0.6, 0.04, 0.03),
]


def scan(side):
    """A head with a smooth phase; the rows of its spectrum that are measured; and their values."""
    draw = np.random.default_rng(0)
    v, u = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")
    head = sum(level * (np.hypot((u - x) / a, (v - y) / b) < 1) for level, x, y, a, b in ELLIPSES)
    head = head * np.exp(1j * (u + v**2 / 2))
    rows = (draw.random(side) < 0.25) | (np.abs(np.fft.fftfreq(side)) < 0.04)
    mask = np.outer(rows, np.ones(side))
    noise = 0.01 * (draw.normal(size=head.shape) + 1j * draw.normal(size=head.shape))
    return head, mask, mask * (np.fft.fft2(head, norm="ortho") + noise)


def misfit(image, data):
    mask, measured = data
    rest = mask * jnp.fft.fft2(image, norm="ortho") - measured
    return jnp.sum(rest.real**2 + rest.imag**2) / 2


def mri():
    head, mask, measured = scan(256)
    filled = np.fft.ifft2(measured, norm="ortho")
    penalty = 0.005 * jr.total_variation(axis=(0, 1), isotropic=True)
    return head, filled, jr.minimize(misfit, filled, (mask, measured), penalty=penalty).params


def compressed_sensing(size=4096, count=400):
    draw = np.random.default_rng(0)
    spikes = np.zeros(size)
    spikes[draw.choice(size, 20, replace=False)] = draw.choice([-1, 1], 20) * draw.uniform(
        0.5, 1, 20
    )
    rows = draw.choice(size, count, replace=False)

    def adjoint(values):
        return scipy.fft.idct(np.bincount(rows, values.ravel(), size), norm="ortho")

    A = LinearOperator(
        (count, size), lambda w: scipy.fft.dct(w.ravel(), norm="ortho")[rows], adjoint
    )
    measured = A @ spikes + 0.002 * draw.normal(size=count)
    fit = jr.fit(A, measured, penalty=5e-6 * jr.l1(), fit_intercept=False)
    return spikes, adjoint(measured), fit.coef


def known_entries(matrix, data):
    is_known, values = data
    return jnp.sum(is_known * (matrix - values) ** 2) / 2


def matrix_completion(side=80):
    draw = np.random.default_rng(0)
    left, right = np.cumsum(draw.normal(size=(2, side, 3)), axis=1) / 5
    matrix, is_known = left @ right.T, draw.random((side, side)) < 0.3
    values = is_known * (matrix + 0.01 * draw.normal(size=matrix.shape))
    found = jr.minimize(known_entries, values, (is_known, values), penalty=0.1 * jr.nuclear_norm())
    return matrix, values, found.params


def main(file=Path("build/inverse_problems.png")):
    problems = {
        "MRI": mri(),
        "compressed sensing": compressed_sensing(),
        "matrix completion": matrix_completion(),
    }
    figure, errors = Figure((8, 7.4), layout="constrained"), {}
    grid = figure.subplots(3, 3, height_ratios=[1, 0.55, 1])
    for axes, (name, (truth, *others)) in zip(grid, problems.items(), strict=True):
        errors[name] = [np.linalg.norm(each - truth) / np.linalg.norm(truth) for each in others]
        labels = ["", *(f"error {error:.1%}" for error in errors[name])]
        for ax, values, label in zip(axes, (truth, *others), labels, strict=True):
            if truth.ndim == 1:
                ax.plot(values, linewidth=0.8)
                ax.set(ylim=(-1.1, 1.1))
            elif np.iscomplexobj(truth):
                ax.imshow(np.abs(values), cmap="gray", vmin=0, vmax=1)
            else:
                ax.imshow(values, cmap="RdBu", vmin=-abs(truth).max(), vmax=abs(truth).max())
            ax.set(xticks=[], yticks=[], xlabel=label)
        axes[0].set(ylabel=name)
    for ax, title in zip(grid[0], ("truth", "missing data taken as 0", "recovered"), strict=True):
        ax.set(title=title)
    file.parent.mkdir(exist_ok=True)
    figure.savefig(file)
    return errors


if __name__ == "__main__":
    print(main())
