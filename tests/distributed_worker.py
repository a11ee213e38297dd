"""One of the two processes of `test_two_processes`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import treeloops as tl


def main(address, rank):
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))

    def total(w, share):
        def device(w):
            steps = 2 + 3 * lax.axis_index("d")
            body = lambda c: (c[0] + 1, w * (lax.pmean(c[1], "d") if share else c[1]))
            x = lax.pcast(jnp.ones(()), "d", to="varying")
            _, x = tl.bounded_while_loop(lambda c: c[0] < steps, body, (0, x), max_steps=999)
            return lax.psum(x, "d")

        return jax.shard_map(device, mesh=mesh, in_specs=P(), out_specs=P())(w)

    def shared(w):
        first = second = w**2
        for _ in range(3):
            second = w * (first + second) / 2
        return first + second

    for share, expected in [(False, lambda w: w**2 + w**5), (True, shared)]:
        slope = jax.jit(jax.grad(total), static_argnums=1)(1.5, share)
        np.testing.assert_allclose(slope.addressable_data(0), jax.grad(expected)(1.5), 1e-5)
    print("gradients agree")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
