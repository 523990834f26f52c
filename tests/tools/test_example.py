import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/train_language_model.py"
SMALL = ["--steps", "40", "--length", "128", "--batch", "4", "--width", "64", "--layers", "2"]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_language_model_learns_as_it_does_on_sdpa(where, capsys):
    runpy.run_path(str(EXAMPLE))["main"](["--device", where, *SMALL])
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split() == ["step", "dense", "dense-sdpa", "packed", "packed-sdpa"]
    _, *curves = zip(*(map(float, row.split()) for row in rows), strict=True)
    tolerance = 2e-4 if where == "cpu" else 3e-3  # float32 and bfloat16
    for ours, theirs in (curves[:2], curves[2:]):
        assert ours[-1] < 0.7 * ours[0]
        assert ours == pytest.approx(theirs, rel=tolerance)
    assert curves[0] != curves[2]
