"""Choose a ridge penalty by following the gradient of the validation deviance."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxglm

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 30)).astype(np.float32)
y = rng.binomial(1, 1 / (1 + np.exp(-X @ rng.normal(0, 0.3, 30))))


@jax.jit
@jax.value_and_grad
def validation_deviance(log_alpha):
    penalty = jaxglm.ElasticNet(jnp.exp(log_alpha), l1_ratio=0)
    fit = jaxglm.fit(X[:100], y[:100], "binomial", penalty=penalty)
    return 2 * jaxglm.nll(fit.predict(X[100:], scale="link"), y[100:], "binomial").mean()


log_alpha, optimizer = jnp.float32(-6), optax.adam(0.2, b1=0.5)
state = optimizer.init(log_alpha)
for _ in range(100):
    deviance, slope = validation_deviance(log_alpha)
    update, state = optimizer.update(slope, state)
    log_alpha += update
print(f"alpha = {np.exp(log_alpha):.3f} gives a mean validation deviance of {deviance:.3f}")
