"""`kernels.adam` under `jax.jit`, on the CPU. JAX lends its buffers, which the step updates in place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from fusestep import kernels


def adam(param, exp_avg, exp_avg_sq, grad, step, lr):
    def update(context, outputs, *inputs):
        (p, m, v), (g, t) = map(np.asarray, outputs), map(np.asarray, inputs[3:])
        kernels.adam(p, g, m, v, step=t, lr=lr)

    # The aliases make each output start as its input, with no copy if that is donated.
    shapes = [jax.ShapeDtypeStruct(param.shape, param.dtype)] * 3
    call = buffer_callback(update, shapes, input_output_aliases={0: 0, 1: 1, 2: 2})
    return call(param, exp_avg, exp_avg_sq, grad, step)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, step, inputs, targets):
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((inputs @ w - targets) ** 2))(state[0])
    return adam(*state, grad, step, lr=0.05), loss


jax.config.update("jax_platforms", "cpu")
rng = np.random.default_rng(0)
inputs = rng.normal(size=(256, 16)).astype("f4")
targets, state, losses = inputs @ rng.normal(size=(16, 4)).astype("f4"), [*jnp.zeros((3, 16, 4))], []
for step in range(1, 301):
    state, loss = train_step(state, step, inputs, targets)
    losses.append(float(loss))
print(f"loss from {losses[0]:.4f} to {losses[-1]:.4f}")
