"""An error in a user's function shows all the user's frames, and few of ours."""

import contextlib
import pickle
import traceback
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
import pytest

import treeloops as tl

PACKAGE = Path(tl.__file__).parent
X = jnp.ones(3)


def misshapen(x):
    return x + jnp.ones(7)


def body(x):
    return misshapen(x)


CALLS = {
    "bounded_while_loop": lambda f, x: tl.bounded_while_loop(jnp.any, f, x, max_steps=3),
    "fori_loop": lambda f, x: tl.fori_loop(0, 3, lambda _, x: f(x), x),
    "scan": lambda f, x: tl.scan(lambda x, _: (f(x), None), x, length=3)[0],
    "scan_while": lambda f, x: tl.scan_while(jnp.any, lambda x, _: (f(x), x), x, length=3)[0],
    "sliding_window_scan": lambda f, x: tl.sliding_window_scan(
        lambda x, _: (f(x), None), x, X, window=2
    )[0],
    "sliding_window_map": lambda f, x: tl.sliding_window_map(f, x, window=3),
    "minimise": lambda f, x: tl.minimise(lambda y, x: f(y * x).sum(), tl.LBFGS(), X, x).value,
    "fixed_point": lambda f, x: tl.fixed_point(lambda y, x: f(y * x), tl.Anderson(), X, x).value,
}
TRANSFORMS = {
    "plain": lambda fn: fn,
    "jit": jax.jit,
    "grad": lambda fn: jax.grad(lambda x: fn(x).sum()),
    "vmap": lambda fn: lambda x: jax.vmap(fn)(x[None]),
}


def raised(fn, *args):
    with pytest.raises(Exception) as info:
        fn(*args)
    return info.value


def functions(error, folder):
    """Returns the function of each frame in `folder` that Python would print, causes included."""
    names = []
    while error is not None:
        frames = traceback.extract_tb(error.__traceback__)
        names += [x.name for x in frames if Path(x.filename).is_relative_to(folder)]
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return names


ours = lambda error: functions(error, PACKAGE)
users = lambda error: functions(error, __file__)


@contextlib.contextmanager
def filtering(mode):
    before = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", mode)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_filtering", before)


@pytest.fixture(autouse=True)
def _filtered_by_default():
    with filtering("auto"):
        yield


def filtered_error(fn, *args):
    """Returns the error of the call, once it is seen to differ only by frames of libraries."""
    error = raised(fn, *args)
    with filtering("off"):
        whole = raised(fn, *args)
    assert (type(error), str(error)) == (type(whole), str(whole))
    assert users(error) == users(whole)
    assert len(ours(whole)) > len(ours(error)) + 3
    return error


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("name", CALLS)
def test_a_shape_error_in_the_body(name, transform):
    error = filtered_error(transform(lambda x: CALLS[name](body, x)), X)
    assert isinstance(error, TypeError) and "incompatible shapes" in str(error)
    assert users(error)[-2:] == ["body", "misshapen"]
    assert ours(error)[0] == name and len(ours(error)) <= 3


def test_collect_while():
    error = filtered_error(lambda: tl.collect_while(jnp.any, lambda x: (body(x), x), X))
    assert ours(error) == ["collect_while"]


def test_an_error_in_the_condition():
    error = filtered_error(lambda: tl.bounded_while_loop(body, jnp.sin, X, max_steps=3))
    assert ours(error) == ["bounded_while_loop"]


def test_a_python_loop():
    with jax.disable_jit():
        assert ours(filtered_error(CALLS["scan"], body, X)) == ["scan"]


def test_a_solver_from_optimistix():
    solve = lambda: tl.minimise(lambda y, _: body(y).sum(), optx.BFGS(1e-3, 1e-3), X)
    assert ours(filtered_error(solve)) == ["minimise"]


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_nested_calls_each_keep_their_own_frame(transform):
    inner = lambda x: CALLS["fori_loop"](body, x)
    middle = lambda x: CALLS["minimise"](inner, x)
    error = filtered_error(transform(lambda x: CALLS["scan"](middle, x)), X)
    assert ours(error) == ["scan", "minimise", "fori_loop"]


def test_a_body_that_is_a_library_layer_keeps_that_frame():
    layer = eqx.nn.Linear(7, 7, key=jax.random.key(0))
    error = filtered_error(CALLS["bounded_while_loop"], layer, X)
    assert functions(error, Path(eqx.nn.__file__).parent) == ["__call__"]
    assert len(ours(error)) <= 3


@pytest.mark.parametrize("name", ["bounded_while_loop", "sliding_window_scan", "fixed_point"])
def test_our_check_of_what_the_body_returns_shows_where_it_raised(name):
    error = filtered_error(CALLS[name], lambda x: x[:2], X)
    last = traceback.extract_tb(error.__traceback__)[-1]
    assert Path(last.filename).is_relative_to(PACKAGE) and last.line.startswith("raise")
    assert ours(error)[0] == name and len(ours(error)) <= 3


def test_our_check_of_an_argument_shows_the_call_and_the_check():
    error = raised(lambda: tl.bounded_while_loop(jnp.any, jnp.sin, X, max_steps=-1))
    assert isinstance(error, ValueError) and "`max_steps` must be at least 0" in str(error)
    assert users(error)[-1] == "<lambda>"
    assert ours(error)[0] == "bounded_while_loop" and len(ours(error)) <= 3


def test_explain_filters_too():
    error = filtered_error(tl.explain, lambda x: CALLS["scan"](body, x), X)
    assert ours(error) == ["explain", "scan"]


@pytest.mark.parametrize("name", [*CALLS, "collect_while"])
def test_the_functions_keep_their_identity(name):
    fn = getattr(tl, name)
    assert fn.__name__ == name and "Example:" in fn.__doc__
    assert pickle.loads(pickle.dumps(fn)) is fn
