"""`compat.install`, as other packages meet it."""

import importlib
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist

import truetile as tt
import truetile.compat
from ranks import Ranks

PACKAGES = ["flash_attn", "flash_attn_interface", "flash_attn_3", "flash_mla", "deep_gemm"]


def run(script, folder):
    """In a process of its own, since installing cannot be undone."""
    script = "import truetile.compat\n" + textwrap.dedent(script)
    (folder / "main.py").write_text(script)
    subprocess.run([sys.executable, folder / "main.py"], check=True)


def test_the_packages_import_and_have_versions(tmp_path):
    run(
        f"""
        from importlib import metadata
        for _ in range(2):
            assert truetile.compat.install(replace=True) == {PACKAGES}
        import deep_gemm, flash_attn, flash_mla
        from flash_attn.bert_padding import pad_input
        from flash_attn.cute import get_scheduler_metadata
        from flash_attn.flash_attn_interface import _wrapped_flash_attn_backward
        from flash_attn.layers.rotary import RotaryEmbedding
        from flash_attn_3.flash_attn_interface import flash_attn_combine

        assert flash_attn.flash_attn_func is truetile.compat.flash_attn.flash_attn_func
        assert deep_gemm.fp8_gemm_nt and flash_mla.get_mla_metadata
        assert metadata.version("flash_attn") == flash_attn.__version__ == "2.8.3+truetile"
        assert "flash-attn-3" in metadata.packages_distributions()["flash_attn_interface"]
        """,
        tmp_path,
    )


def test_a_real_installation_is_hidden_only_on_request(tmp_path):
    for name in ("flash_attn", "flash_mla"):
        (tmp_path / f"{name}.py").write_text("real = True")
    run(
        """
        import sys
        from importlib import metadata
        assert not {"flash_attn", "flash_mla"} & {*truetile.compat.install()}
        assert "flash-attn-4" not in metadata.packages_distributions().get("flash_attn", [])
        import flash_mla
        assert flash_mla.real
        try:
            truetile.compat.install(replace=True)
            sys.exit("an imported package was replaced")
        except truetile.InvalidArgument as error:
            assert "flash_mla is imported" in str(error)
        del sys.modules["flash_mla"]
        truetile.compat.install(replace=True)
        import flash_attn
        assert not hasattr(flash_attn, "real")
        """,
        tmp_path,
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_transformers_takes_its_own_flash_attention_paths(tmp_path, device):
    pytest.importorskip("transformers")
    run(
        f"""
        truetile.compat.install(replace=True)
        import torch, transformers
        from transformers import modeling_flash_attention_utils as flash
        if {device == "cpu"}:  # Transformers asks for a GPU, which truetile does not need
            transformers.utils.import_utils.is_torch_cuda_available = lambda: True
            transformers.PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True
        assert transformers.utils.is_flash_attn_2_available()

        torch.manual_seed(0)
        config = transformers.MistralConfig(
            vocab_size=64, hidden_size=128, intermediate_size=64, num_hidden_layers=2,
            num_attention_heads=2, num_key_value_heads=1, sliding_window=8, initializer_range=0.1,
        )
        model = transformers.MistralForCausalLM(config).to("{device}")
        tokens = torch.randint(64, (2, 20), device="{device}")
        kept = torch.arange(20, device="{device}") >= torch.tensor([[0], [7]], device="{device}")

        def logits(name):
            model.set_attn_implementation(name)
            return model(tokens, attention_mask=kept.long()).logits[kept].float()

        exact = logits("eager")
        model.half()
        bound = 2 * (logits("eager") - exact).abs().max()
        for version in (2, 3, 4):
            assert (logits(f"flash_attention_{{version}}") - exact).abs().max() < bound
            assert flash._flash_varlen_fn.__module__.startswith("truetile")
        """,
        tmp_path,
    )


def test_diffusers_finds_flash_attention(tmp_path):
    pytest.importorskip("diffusers")
    run(
        """
        truetile.compat.install(replace=True)
        import torch
        from diffusers.models.attention_dispatch import dispatch_attention_fn
        q = torch.randn(1, 9, 2, 16)
        out = dispatch_attention_fn(q, q, q, backend="flash")
        torch.testing.assert_close(out, truetile.attention(q, q, q))
        """,
        tmp_path,
    )


def ring_against_one_rank(packed):
    truetile.compat.install(replace=True)
    sys.modules["ring_flash_attn.adapters"] = adapters = type(sys)("adapters")  # for Transformers 4
    adapters.__getattr__ = lambda name: None
    ring = importlib.import_module("ring_flash_attn")
    *inputs, dout = torch.randn(4, 1, 32, 2, 16).half()  # in float32, its buffers alias
    whole = [each.requires_grad_() for each in inputs]
    out = tt.attention(*whole, causal=True)
    expected = out, *torch.autograd.grad(out, whole, dout)

    def own(tensor):
        parts = tensor.detach().chunk(4, 1)
        return torch.cat([parts[dist.get_rank()], parts[3 - dist.get_rank()]], 1)

    local = [own(each).requires_grad_() for each in whole]
    if packed:
        offsets = torch.tensor([0, 16], dtype=torch.int32)
        rows = (each[0] for each in local)
        out = ring.zigzag_ring_flash_attn_varlen_func(*rows, offsets, 16, causal=True)[None]
    else:
        out = ring.zigzag_ring_flash_attn_func(*local, causal=True)
    for got, want in zip((out, *torch.autograd.grad(out, local, own(dout))), expected, strict=True):
        assert (got - own(want)).abs().max() < 4 * 2**-11 * want.abs().max()


@pytest.mark.skipif(not importlib.util.find_spec("ring_flash_attn"), reason="needs ring-flash-attn")
def test_ring_flash_attn_runs_on_two_ranks(tmp_path):
    with Ranks(2, tmp_path) as ranks:
        for packed in (False, True):
            ranks.run(ring_against_one_rank, packed)
