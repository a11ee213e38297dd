import numpy as np
import pytest

from examples import decode, ode, regulariser, relaxation, sunspots, waves

pytestmark = pytest.mark.usefixtures("relaxed")


@pytest.mark.slow
def test_sunspots(tmp_path):
    results = sunspots.main(tmp_path)
    assert results["error"] < 1e-5 and (results["first"], results["later"]) == (1, 0)
    assert abs(results["peak"] - 94.3505) < 1e-4 and results["ahead"] == 4
    np.testing.assert_allclose(results["slope"], results["differenced"], rtol=1e-5)
    assert (tmp_path / "sunspots.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_ode(tmp_path):
    np.testing.assert_allclose(*ode.main(tmp_path), rtol=1e-5)


@pytest.mark.slow
def test_relaxation(tmp_path, single):
    disagreement, covered = relaxation.main(tmp_path)
    assert disagreement < 1e-3 and 0.6 < covered < 0.72


@pytest.mark.slow
def test_regulariser(tmp_path):
    np.testing.assert_allclose(*regulariser.main(tmp_path), atol=1e-3)


@pytest.mark.slow
def test_decoding_with_tiny_random_weights():
    rng, width = np.random.default_rng(3), 8
    shapes = {"wte.weight": (7, width), "wpe.weight": (12, width)}
    layers = {"ln_1": (1,), "ln_2": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    layers |= {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layers = {f"h.{i}.{name}": shape for i in range(2) for name, shape in layers.items()}
    for name, shape in (layers | {"ln_f": (1,)}).items():
        shapes[f"{name}.weight"] = tuple(width * n for n in shape)
        shapes[f"{name}.bias"] = (width * shape[-1],)
    weights = {
        f"transformer.{name}": 0.6 * rng.normal(size=shape) for name, shape in shapes.items()
    }
    model = decode.GPT2.from_weights(weights, heads=2)

    prompts = [[1, 2, 3], [4], [5, 6]]
    end = decode.decode_uncached(model, prompts[0], -1, 12)[0][2]
    results = decode.run(model, prompts, end, 12)
    assert len({len(result.text) for result in results}) > 1
    assert max(result.gradient_error for result in results) < 1e-9


@pytest.mark.slow
def test_waves(tmp_path):
    disagreement, error = waves.main(tmp_path, evaluations=15)
    assert disagreement < 1e-3 and error < 0.3
    assert (tmp_path / "waves.png").read_bytes().startswith(b"\x89PNG")
