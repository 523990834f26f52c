"""The Python samples of each page run, in order, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

import truetile as tt
from truetile.testing.bench.report import Report
from truetile.testing.bench.tables import as_markdown

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def context_of(page, device):
    """What the fragments of a page take for granted."""

    def halves(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    def indices(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    if page.name == "serving.md":
        return {
            **dict(zip("qkv", halves(3, 2, 2, 64), strict=True)),
            **dict(zip(("k_cache", "v_cache"), halves(2, 4, 16, 2, 64), strict=True)),
            "slots": indices(20, 51),
            "page_table": indices([1], [3]),
            "kv_lens": indices(5, 4),
            "cu_seqlens_q": indices(0, 1, 2),
            "req_to_token": indices([*range(16, 32)], [*range(48, 64)]),
            "request_indices": indices(0, 1),
            "P": 16,
            "max_pages": 1,
            "indptr": indices(0, 1, 2),
            "indices": indices(1, 3),
            "last_page_len": indices(5, 4),
            "per_head": torch.ones(2, device=device),
        }
    if page.name == "mla.md":
        return {
            **dict.fromkeys(("seq_lens", "cache_seqlens"), indices(150, 20)),
            **dict.fromkeys(("scale", "sm_scale", "kv_scale"), 0.1),
            "latent": halves(2, 512),
            "k_pe": halves(2, 64),
            "slots": indices(341, 467),
            "max_seq_len": 150,
            "num_batches": 2,
            "q": halves(2, 1, 16, 576),
            "k_cache": halves(8, 64, 1, 576),
            "block_table": indices([3, 0, 5], [7, -1, -1]),
        }
    if page.name == "block-scaling.md":
        blocks = torch.zeros(4, 32, 4, 16, dtype=torch.uint8, device=device)
        tensors = {"gate_up_proj_blocks": blocks, "gate_up_proj_scales": blocks[..., 0] + 127}
        return {"weight": halves(64, 128), "x": halves(3, 128), "tensors": tensors}
    return {}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("page", [*filter(samples_of, PAGES)], ids=lambda page: page.name)
def test_the_samples_run(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    context = context_of(page, device)
    names = {"__name__": page.stem} | (context and context | {"torch": torch, "tt": tt})
    for sample in samples_of(page):
        exec(compile(sample.replace('"cuda"', f'"{device}"'), page.name, "exec"), names)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_tables_of_speed_are_those_of_the_stored_results():
    tables = as_markdown(Report.load(ROOT / "docs/h100-results.json"))
    rows = {line for line in tables.splitlines() if line.startswith("|")}
    assert rows
    assert rows <= set((ROOT / "docs/performance.md").read_text().splitlines())


def test_the_api_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/commands.md").read_text()
    assert [name for name in tt.__all__ if f"tt.{name}" not in reference] == []


def test_the_files_that_the_architecture_page_names_exist():
    """It names them by the ends of their paths."""
    page = (ROOT / "docs/architecture.md").read_text()
    named = set(re.findall(r"(?<=[ `])[\w/]+\.(?:cuh|[ch]pp|pyi?|cmake)\b", page))
    folders = ("cmake", "include", "kernels", "python", "src", "tests", "tools")
    paths = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    assert named
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []
