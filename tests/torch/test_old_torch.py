"""A torch before the floor gets one message, wherever it is first met."""

import pytest

from support import run_python
from truetile._dependencies import why_torch_is_too_old

REFUSAL = "torch 2.4.1+cu121 is installed, and truetile needs 2.5 or later; upgrade torch"


@pytest.mark.parametrize("version", ["2.5.0", "2.5.0a0+e000cf0ad9.nv24.10", "2.10.0+cpu", "3.0.0"])
def test_later_releases_are_accepted(version):
    assert why_torch_is_too_old(version) is None


def test_every_way_in_is_refused_and_numpy_still_works():
    printed = run_python(
        """
        import numpy as np, torch, truetile as tt
        from truetile.cli import main

        torch.__version__ = "2.4.1+cu121"
        q = torch.ones(1, 2, 1, 8)
        modules = ["ops", "compat.flash_attn", "distributed", "integrations.transformers"]
        calls = ["tt.attention(q, q, q)", "tt.attention(q.to('meta'), q, q)"]
        for statement in calls + [f"import truetile.{module}" for module in modules]:
            try:
                exec(statement)
            except tt.Unsupported as error:
                print(error)
        assert np.array_equal(tt.attention(*[q.numpy()] * 3), q.numpy())
        main(["info"])
        """
    )
    lines = printed.splitlines()
    assert lines[:6] == [REFUSAL] * 6
    assert any(line.startswith("torch:") and line.endswith(REFUSAL) for line in lines[6:])
