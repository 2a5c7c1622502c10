"""Run by `test_devices.py` in a process that has four CPU devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm

from simulate import assert_same_fit, problem, quiet_fit, quietly

X, Y = problem("poisson", n=1000, k=300)
Y[:, 1] = 0


@pytest.mark.parametrize(
    "verb",
    [
        lambda: quiet_fit(X, Y, "poisson"),
        lambda: jaxglm.bootstrap(X, Y[:, 0], "poisson", key=0, n_resamples=100),
        lambda: quietly(jaxglm.screen, X, Y[:, 0], Y[:, 1:], "poisson", test="score"),
        lambda: quietly(jaxglm.screen, X, Y[:, 0], Y[:, 1:], "poisson"),
    ],
)
def test_host_batches_use_every_device_and_give_one_devices_answer(verb, monkeypatch):
    used, shard_map = [], jax.shard_map
    monkeypatch.setattr(
        jax, "shard_map", lambda f, **k: used.append(k["mesh"]) or shard_map(f, **k)
    )
    spread = verb()
    with jax.default_device(jax.devices()[2]):
        alone = verb()
    assert [mesh.size for mesh in used] == [4]
    assert_allclose(spread.coef, alone.coef, rtol=1e-12)
    assert_array_equal(spread.status, alone.status)


def test_fit_and_its_gradient_inside_shard_map():
    mesh = jax.make_mesh((2, 2), ("responses", "idle"), (AxisType.Auto,) * 2)

    def total(X):
        fit_some = jax.shard_map(
            lambda X, Y: jaxglm.fit(X, Y, "poisson").coef,
            mesh=mesh,
            in_specs=(P(), P(None, "responses")),
            out_specs=P("responses"),
        )
        coef = fit_some(X, Y[:, :4])
        return coef[2:, 1].sum(), coef

    with jax.enable_x64(True):
        gradient, coef = map(np.array, jax.jit(jax.grad(total, has_aux=True))(jnp.array(X)))
    nudge = 1e-5 * np.random.default_rng(0).normal(size=X.shape)
    up, down = (quiet_fit(X + step, Y, "poisson").coef for step in (nudge, -nudge))
    assert_allclose(coef[[0, 2, 3]], (up + down)[[0, 2, 3]] / 2, rtol=1e-6)
    assert_allclose(np.vdot(gradient, nudge), (up - down)[2:4, 1].sum() / 2, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "spec"), [(AxisType.Explicit, P("split")), (AxisType.Auto, P(None, "split"))]
)
def test_sharded_rows_or_responses_are_never_gathered(kind, spec):
    mesh, by_rows = jax.make_mesh((4,), ("split",), (kind,)), spec == P("split")
    y = Y[:, 0] if by_rows else Y[:, :8]
    with jax.enable_x64(True):
        data = jax.device_put(
            (X, y), (NamedSharding(mesh, spec if by_rows else P()), NamedSharding(mesh, spec))
        )
        program = jax.jit(lambda X, y: jaxglm.fit(X, y, "poisson")).lower(*data).compile()
        fit = jax.tree.map(np.array, program(*data))
    assert_same_fit(fit, quiet_fit(X, y, "poisson"))
    assert not re.findall(r"\[[\d,]*1000[\d,]*\]\S* all-gather", program.as_text())
