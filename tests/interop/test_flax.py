"""The recipes in docs/flax.md against Python loops, and the traps that the page names."""

import jax
import jax.numpy as jnp
import pytest

import treeloops as tl

from ..helpers import assert_close
from ..snippets import ROOT, python_blocks

pytestmark = pytest.mark.usefixtures("relaxed", "single")


def section(title):
    # A release of Flax may not import on the newest JAX.
    pytest.importorskip(f"flax.{title.lower()}", exc_type=ImportError)
    text = (ROOT / "docs" / "flax.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]
    page = {"__name__": __name__}
    exec(compile("\n".join(python_blocks(text)), "<snippet>", "exec"), page)
    return page


@pytest.mark.heavy
def test_nnx():
    page = section("NNX")
    nnx, x = page["nnx"], page["x"]
    new = lambda: page["Block"](nnx.Rngs(0))

    model, by_hand = new(), nnx.grad(lambda model: jnp.sum(model(model(model(x))) ** 2))
    assert_close([page["first"], page["second"]], [by_hand(model), by_hand(model)], 1e-3)
    assert_close(page["model"].norm.mean[...], model.norm.mean[...], 1e-5)

    step = lambda _, carry: (carry[0], carry[0](carry[1]))
    copy, _ = tl.fori_loop(0, 3, step, (model := new(), x))
    assert (model.dropout.rngs.count[...], copy.dropout.rngs.count[...]) == (0, 3)
    with pytest.raises(Exception, match="different trace level"):
        tl.fori_loop(0, 3, lambda _, x: model(x), x)

    tied = nnx.Sequential(model, model)
    copy, _ = tl.fori_loop(0, 3, step, (tied, x))
    assert copy.layers[0] is not copy.layers[1]
    page["repeat"](tied, x, 3)
    assert model.dropout.rngs.count[...] == 6


def test_linen():
    page = section("Linen")
    nn, x, key, block = page["nn"], page["x"], page["key"], page["Block"]()
    start = block.init(key, x)

    def by_hand(params):
        y, changed = x, {"batch_stats": start["batch_stats"]}
        for i in range(3):
            options = {"rngs": {"dropout": jax.random.fold_in(key, i)}, "mutable": ["batch_stats"]}
            y, changed = block.apply({"params": params, **changed}, y, **options)
        return jnp.sum(y**2), changed["batch_stats"]

    expected = jax.jit(jax.grad(by_hand, has_aux=True))(start["params"])
    assert_close((page["gradient"], page["stats"]), expected, 1e-3)

    class Inside(nn.Module):
        layer: nn.Module

        def __call__(self, x):
            return tl.scan(lambda c, _: (c, self.layer(x)), 0, length=2)[1]

    masks = Inside(nn.Dropout(0.5, deterministic=False)).apply({}, x, rngs={"dropout": key})
    assert jnp.array_equal(*masks)
    leaked = Inside(nn.Dense(4)).init(key, x)
    with pytest.raises(jax.errors.UnexpectedTracerError):
        jnp.sin(leaked["params"]["layer"]["bias"])
