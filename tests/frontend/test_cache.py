"""What is compiled again outside `jit`, and what is kept alive."""

import dataclasses
import functools
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treeloops as tl

from ..helpers import compilations


class Model:
    def __init__(self, rate):
        self.rate = rate

    def step(self, x, _):
        return x * self.rate, None

    __call__ = step

    def loss(self, y, _):
        return (y - self.rate) ** 2


class Slotted:
    __slots__ = ("rate", "__weakref__")
    __init__, __call__ = Model.__init__, Model.step


class Holder(eqx.Module):
    model: object = eqx.field(static=True)

    def __call__(self, x, _):
        return self.model.step(x, None)


@dataclasses.dataclass(frozen=True)
class Frozen:
    model: object
    __call__ = Holder.__call__


SPELLINGS = {
    "bound method": lambda model: model.step,
    "callable": lambda model: model,
    "functools.partial": lambda model: functools.partial(Model.step, model),
    "eqx.Partial": lambda model: eqx.Partial(Model.step, model),
    "eqx.Partial of a method": lambda model: eqx.Partial(model.step),
    "stored method": lambda model: eqx.Partial(vars(model).setdefault("stored", model.step)),
    "jax Partial": lambda model: jax.tree_util.Partial(model.step),
    "static field": Holder,
    "frozen dataclass": Frozen,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_changed_object_is_seen(name):
    model = Model(2.0)
    run = lambda: tl.scan(SPELLINGS[name](model), 1.0, length=5)[0]
    assert run() == 32
    model.rate = 3.0
    assert run() == 243


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str = "settings"


class Subclass(Settings):
    def __init__(self, rate):
        vars(self)["rate"] = rate


class Dictionary(dict):
    __init__ = Model.__init__


class Named(Model):
    __eq__, __hash__ = lambda self, other: True, lambda self: 0


@pytest.mark.parametrize("kind", [Subclass, Dictionary, Named])
def test_an_equal_object_with_other_attributes(kind):
    run = lambda rate: tl.scan(eqx.Partial(Model.step, kind(rate)), 1.0, length=5)[0]
    assert (run(2.0), run(3.0)) == (32, 243)


def test_a_wrapper_and_an_attribute_of_a_class():
    class Wrapper(Model):
        def __init__(self):
            functools.update_wrapper(self, jnp.sin)

    model = Wrapper()
    for Wrapper.rate in (2.0, 3.0):
        assert tl.scan(eqx.Partial(Model.step, model), 1.0, length=5)[0] == model.rate**5


def test_a_static_field_of_an_earlier_call_that_has_since_changed():
    class State(eqx.Module):
        x: jax.Array
        options: dict = eqx.field(static=True)

    step = lambda s, _: (State(s.x * s.options["rate"], s.options), None)
    first = {"rate": 2.0}
    tl.scan(step, State(jnp.ones(()), first), length=2)
    first["rate"] = 9.0
    out, _ = tl.scan(step, State(jnp.ones(()), {"rate": 2.0}), length=2)
    assert out.x == 4 and out.options == {"rate": 2.0}


def test_a_new_callable_is_traced_again_as_by_lax():
    step = lambda x, _: (x * rate, None)
    for rate in (2.0, 3.0):
        assert tl.scan(functools.partial(step), 1.0, length=5)[0] == rate**5


def test_equal_settings_compile_nothing():
    step = lambda settings, x, _: (x + len(settings.name), None)
    tl.scan(eqx.Partial(step, Settings()), 1, length=5)
    with compilations() as events:
        x, _ = tl.scan(eqx.Partial(step, Settings()), 2, length=5)
    assert not events and x == 42


def test_a_gradient_in_an_attribute():
    model = Model(2.0)

    def run(rate):
        model.rate = rate
        return tl.scan(model.step, 1.0, length=5)[0]

    assert run(2.0) == 32 and jax.grad(run)(3.0) == 405 and jax.grad(run)(1.0) == 5


def test_slots_and_an_array_changed_in_place():
    model = Slotted(np.array(2.0))
    assert tl.scan(model, 1.0, length=5)[0] == 32
    model.rate += 1
    assert tl.scan(model, 1.0, length=5)[0] == 243


@pytest.mark.slow
def test_the_solver_sees_a_changed_object():
    model, in_args = Model(2.0), lambda y, model: model.loss(y, None)
    for model.rate in (2.0, 3.0):
        assert jnp.isclose(tl.minimise(model.loss, tl.LBFGS(), 0.0).value, model.rate)
        assert jnp.isclose(tl.minimise(in_args, tl.LBFGS(), 0.0, model).value, model.rate)


@pytest.mark.parametrize("name", ["callable", "eqx.Partial", "static field"])
def test_an_unchanged_object_compiles_nothing(name):
    model = Model(2.0)
    tl.scan(SPELLINGS[name](model), 1.0, length=5)
    with compilations() as events:
        tl.scan(SPELLINGS[name](model), 2.0, length=5)
    assert not events


def test_an_object_that_counts_its_traces_is_traced_once():
    class Counting(Model):
        traces = 0

        def __call__(self, x, _):
            self.traces += 1
            return self.step(x, None)

    model = Counting(2.0)
    assert [tl.scan(model, x, length=2)[0] for x in (1.0, 2.0)] == [4, 8] and model.traces == 1


def test_a_method_of_a_module_with_new_arrays_compiles_nothing():
    class Cell(eqx.Module):
        mlp: eqx.nn.MLP

        def step(self, x, _):
            return self.mlp(x), None

    first, second = (Cell(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(i))) for i in range(2))
    x = jnp.ones(2)
    tl.scan(first.step, x, length=1)
    with compilations() as events:
        y, _ = tl.scan(second.step, x, length=1)
    assert not events and jnp.allclose(y, second.mlp(x))


def below_nine(x):
    return x.sum() < 9


CALLS = {
    "while": lambda f, x: tl.bounded_while_loop(below_nine, f, x, max_steps=3),
    "in the carry": lambda f, x: tl.scan(apply_carried, (f, x), length=2),
    "jax Partial": lambda f, x: tl.scan(jax.tree_util.Partial(lambda c, _: (f(c), c)), x, length=2),
    "collect_while": lambda f, x: tl.collect_while(below_nine, lambda c: (f(c), c), x),
    "minimise": lambda f, x: tl.minimise(lambda y, _: jnp.sum(f(y) ** 2), tl.LBFGS(), x),
}


def apply_carried(c, _):
    return (c[0], c[0](c[1])), None


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow_after(4)
def test_a_dead_closure_is_freed(name):
    def call(i):
        data = jnp.full(3, i + 1.0)
        f = lambda x: x + data
        jax.block_until_ready(CALLS[name](f, jnp.zeros(3)))
        return weakref.ref(f), weakref.ref(data)

    closures, arrays = zip(*map(call, range(2)))
    gc.collect()
    assert not any(ref() for ref in closures)
    jax.clear_caches()
    gc.collect()
    assert all(ref() is None for ref in arrays)
