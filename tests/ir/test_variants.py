"""`Program.transform` reaches every variant of a step, or records why it does not."""

import jax
import jax.numpy as jnp
import pytest

from treeloops._ir.program import AgreeingPass
from treeloops._jax.graph import anywhere_in

from ..helpers import loop, programs, repeat

LANES = 8


@jax.custom_vjp
def opaque(x):
    return jnp.sin(x)


opaque.defvjp(lambda x: (opaque(x), x), lambda x, g: (g * jnp.cos(x),))


@pytest.fixture
def program():
    """A batch with uneven lanes and a user's rule, which has all three kinds of variant."""
    lane = lambda x, steps: repeat(loop(batch_size=2), steps, opaque, x)
    (program,) = programs(jax.vmap(lane), jnp.ones(LANES), jnp.arange(LANES))
    assert program.unmasked_step is not None and program.compacted(2).unmasked_step is not None
    return program


def with_tanh(variant):
    apply = lambda x: jnp.tanh(x) if x.dtype == jnp.float64 else x
    return variant.retrace(lambda values: [apply(x) for x in variant.apply(values)])


def has_tanh(step):
    return any(anywhere_in(eqn, lambda e: e.primitive.name == "tanh") for eqn in step.eqns)


def steps_of(program):
    group, alone = program.compacted(2), program.compacted(1)
    return [program.step, program.unmasked_step, group.step, group.unmasked_step, alone.step]


def test_a_pass_reaches_every_variant(program):
    assert not any(map(has_tanh, steps_of(program)))
    assert all(map(has_tanh, steps_of(program.transform("tanh", with_tanh)[0])))


def test_a_derivative_drops_only_the_unmasked_steps(program):
    new, _ = program.transform("tanh", with_tanh, differentiates=True)
    assert [step and has_tanh(step) for step in steps_of(new)] == [True, None, True, None, True]


def test_a_pass_that_refuses_a_variant_is_named_as_the_reason(program):
    picky = lambda variant: with_tanh(variant) if variant.lanes == (LANES,) else None
    later, _ = program.transform("a picky pass", picky)[0].transform("tanh", with_tanh)
    assert later.compacted(2) == "a picky pass needs the whole batch"
    assert program.without_variants("of a test").compacted(2) == "of a test"


def test_a_variant_that_needs_more_variables_than_the_main_one_is_refused(program):
    def grow(variant, found):
        return (variant, []), found | {0 if variant.lanes == (LANES,) else 1}

    agreeing = AgreeingPass(grow, [])
    new, _ = program.transform("growing", agreeing)
    assert new.compacted(2) == "growing needs the whole batch" and agreeing.found == {0}


def test_only_a_variant_can_replace_its_step(program):
    assert not {"retrace", "rewrite", "with_step"} & set(dir(program))
    with pytest.raises(AssertionError):
        program.replace(step=program.step)
