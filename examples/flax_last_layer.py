"""A Flax NNX network whose last layer is a GLM fit, trained through that fit in float32.

Each step fits the last layer exactly to one half of the data, and moves the hidden layers to lower
the loss on the other half.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxglm


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(2, 8, rngs=rngs)

    def __call__(self, X, y, new_X):
        """The linear predictor at `new_X`, from a Poisson regression on the features of `X`."""
        features, new_features = jnp.tanh(self.hidden(X)), jnp.tanh(self.hidden(new_X))
        # A little ridge keeps the fit finite and smooth when features are nearly collinear.
        fit = jaxglm.fit(features, y, "poisson", penalty=jaxglm.ElasticNet(1e-3, l1_ratio=0))
        return fit.predict(new_features, scale="link")


@nnx.jit
def train_step(network, optimizer, X, y):
    def loss(network):
        return jaxglm.nll(network(X[::2], y[::2], X[1::2]), y[1::2], "poisson").mean()

    value, gradient = nnx.value_and_grad(loss)(network)
    optimizer.update(network, gradient)
    return value


X = jax.random.normal(jax.random.key(0), (600, 2))
truth = 1 + jnp.sin(2 * X[:, 0]) * jnp.tanh(X[:, 1])
y = jax.random.poisson(jax.random.key(1), jnp.exp(truth))

network = Network(nnx.Rngs(0))
optimizer = nnx.Optimizer(network, optax.adam(0.03), wrt=nnx.Param)
losses = [float(train_step(network, optimizer, X, y)) for _ in range(200)]
floor = float(jaxglm.nll(truth[1::2], y[1::2], "poisson").mean())
print(f"Loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last; the true means give {floor:.3f}")
