import copy
import io
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import truetile as tt
from operands import FORMATS, OWN_DTYPES, random_quantized, values_of
from support import run_python

LIBRARIES = [safetensors.torch, safetensors.numpy]
# What each release wrote. Every later one must open these files: leave their bytes as they are.
STORED = Path(__file__).parents[1] / "stored/0.1.0"

VERSION_1_ENTRIES = {
    "w.global_scale": ("F32", [], b"\x00\x00\x00\x3f"),
    "w.version": ("I32", [], b"\x01\x00\x00\x00"),
    "w.data": ("U8", [1, 10], b"\x21\x43\x65\x87\xa9\xcb\xed\x0f\x72\xf1"),
    "w.format": ("U8", [5], b"nvfp4"),
    "w.scales": ("U8", [1, 2], b"\x40\x50"),
    "w.swizzled": ("U8", [], b"\x00"),
}
VERSION_1_VALUES = [[0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6, 0, 4, 24, 2, -24]]
VERSION_2_ENTRIES = VERSION_1_ENTRIES | {
    "w.version": ("I32", [], b"\x02\x00\x00\x00"),
    "w.entries": ("U8", [40], b"format swizzled data scales global_scale"),
}


def file_of(entries):
    header, body = {}, b""
    for name, (dtype, shape, content) in entries.items():
        offsets = [len(body), len(body) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        body += content
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def assert_same(found, expected):
    assert (found.format, found.swizzled) == (expected.format, expected.swizzled)
    assert (found.data.dtype, found.scales.dtype) == OWN_DTYPES[expected.format]
    assert found.device == expected.device
    assert torch.equal(values_of(found), values_of(expected))


@pytest.mark.parametrize("entries", [VERSION_1_ENTRIES, VERSION_2_ENTRIES])
@pytest.mark.parametrize("library", LIBRARIES)
def test_each_version_is_read_and_the_last_is_written(library, entries):
    t = tt.BlockScaled.from_state_dict(library.load(file_of(entries)), "w.")
    assert tt.dequantize(t, "float32").tolist() == VERSION_1_VALUES
    written = safetensors.deserialize(library.save(t.state_dict("w.")))
    assert {name: (e["dtype"], e["shape"], e["data"]) for name, e in written} == VERSION_2_ENTRIES


def from_safetensors(library):
    state = library.load_file(STORED / "state_dict.safetensors")
    names = {key.partition(".")[0] for key in state}
    return {name: tt.BlockScaled.from_state_dict(state, f"{name}.") for name in names}


@pytest.mark.parametrize(
    "open_tensors",
    [
        lambda: from_safetensors(safetensors.torch),
        lambda: from_safetensors(safetensors.numpy),
        lambda: torch.load(STORED / "tensors.pt", weights_only=True),
        lambda: pickle.loads((STORED / "torch.pickle").read_bytes()),
        lambda: pickle.loads((STORED / "numpy.pickle").read_bytes()),
    ],
)
def test_the_files_of_an_earlier_release_open(open_tensors):
    values = safetensors.numpy.load_file(STORED / "values.safetensors")
    found = {name: tt.dequantize(t, "float32").tolist() for name, t in open_tensors().items()}
    assert found == {name: array.tolist() for name, array in values.items()}


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_experts_round_trip_through_one_file(device, format, swizzled, tmp_path):
    experts = random_quantized(device, (2, 3, 5, 80), format, swizzled)
    tensors = {"0.": experts[0, 0], "1.": experts[0, 1], "strided.": experts.to("cpu")[:, 2]}
    state = {}
    for prefix, tensor in tensors.items():
        state |= tensor.state_dict(prefix)
    safetensors.torch.save_file(state, tmp_path / "experts")

    loaded = safetensors.torch.load_file(tmp_path / "experts", device=device)
    arrays = safetensors.numpy.load_file(tmp_path / "experts")
    for prefix, tensor in tensors.items():
        found = tt.BlockScaled.from_state_dict(loaded, prefix)
        assert_same(found, tensor.to(device))
        assert found.data.data_ptr() == loaded[prefix + "data"].data_ptr()
        from_numpy = tt.dequantize(tt.BlockScaled.from_state_dict(arrays, prefix), np.float32)
        assert np.array_equal(from_numpy, values_of(tensor).cpu().numpy())


@pytest.mark.parametrize("format", FORMATS)
def test_strided_numpy_arrays_round_trip(format):
    t = tt.quantize(np.random.default_rng(0).standard_normal((6, 80), "f"), format)[::-2]
    stored = safetensors.numpy.load(safetensors.numpy.save(t.state_dict()))
    for found in (tt.BlockScaled.from_state_dict(stored), pickle.loads(pickle.dumps(t))):
        assert np.array_equal(tt.dequantize(found, np.float32), tt.dequantize(t, np.float32))


def torch_saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def torch_loaded(saved, **options):
    return torch.load(io.BytesIO(saved), weights_only=True, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_pickles_and_copies(device, format):
    t = random_quantized(device, (5, 80), format, swizzled=True)
    shallow, deep = copy.copy(t), copy.deepcopy(t)
    for found in (shallow, deep, pickle.loads(pickle.dumps(t)), torch_loaded(torch_saved(t))):
        assert_same(found, t)
    assert shallow.data.data_ptr() == t.data.data_ptr() != deep.data.data_ptr()


@pytest.mark.parametrize("index", [0, 3, (3, slice(8, 40))])
def test_a_view_stores_only_its_own_bytes(device, index):
    view = random_quantized(device, (32, 64, 512), "nvfp4", swizzled=False)[index]
    own = view.data.nbytes + view.scales.nbytes
    for stored in (pickle.dumps(view), torch_saved(view), torch_saved(view.state_dict())):
        assert own < len(stored) < own + 4096
    assert_same(pickle.loads(pickle.dumps(view)), view)
    assert copy.deepcopy(view).data.untyped_storage().nbytes() == view.data.nbytes
    assert copy.copy(view).data.data_ptr() == view.data.data_ptr()


def test_a_whole_tensor_is_stored_without_a_copy(device):
    t = tt.quantize(torch.randn(5, 64, device=device), "mxfp4")
    assert t.state_dict()["data"].data_ptr() == t.data.data_ptr()


def test_torch_may_unpickle_before_its_tensors_have_values():
    t = random_quantized("cpu", (5, 80), "nvfp4", swizzled=False)
    assert_same(torch_loaded(torch_saved(t, _use_new_zipfile_serialization=False)), t)
    on_meta = torch_loaded(torch_saved(t), map_location="meta")
    assert (on_meta.shape, on_meta.format, on_meta.device.type) == (t.shape, "nvfp4", "meta")


@pytest.mark.parametrize(
    "imports",
    ["import torch, truetile", "import truetile; importlib.util.find_spec('torch'); import torch"],
)
def test_importing_truetile_is_enough_for_torch_load(imports):
    code = f"""
        import importlib.util
        {imports}
        tensors = torch.load({str(STORED / "tensors.pt")!r}, weights_only=True)
        print(tensors["nvfp4"].format, type(torch.__spec__.loader).__name__)
    """
    assert run_python(code).split() == ["nvfp4", "SourceFileLoader"]


def test_an_unknown_version_is_refused_before_anything_else():
    with pytest.raises(tt.Unsupported, match=r"tensors\['w.version'\] is 3; .* versions 1 to 2"):
        tt.BlockScaled.from_state_dict({"w.version": np.array(3, np.int32)}, "w.")
    with pytest.raises(tt.Unsupported, match="pickled BlockScaled is 3"):
        object.__new__(tt.BlockScaled).__setstate__({"version": 3})


@pytest.mark.parametrize("format", FORMATS)
def test_any_lost_entry_is_refused(format):
    t = random_quantized("cpu", (5, 80), format, swizzled=False)
    state = tt.BlockScaled(t.data, t.scales, format, global_scale=0.5).state_dict()
    for lost in state:
        with pytest.raises(tt.InvalidArgument, match=rf"tensors\['{lost}'\] is missing"):
            tt.BlockScaled.from_state_dict({key: state[key] for key in state.keys() - {lost}})


def test_a_global_scale_left_by_another_tensor_is_refused():
    x = torch.randn(4, 32)
    state = tt.quantize(x, "nvfp4").state_dict() | tt.quantize(x, "mxfp4").state_dict()
    with pytest.raises(tt.InvalidArgument, match=r"\['global_scale'\] is not of this tensor"):
        tt.BlockScaled.from_state_dict(state)


BAD_ENTRIES = {
    "tensors['w.version'] is missing; the entries of state_dict(prefix='w.')": ("version", None),
    "tensors['w.entries'] is 'data'": ("entries", np.frombuffer(b"data", np.uint8)),
    "tensors['w.data'] has dtype float32; uint8 is": ("data", np.zeros((1, 10), "f")),
    "tensors['w.format'] has type str": ("format", "nvfp4"),
    "format is 'nvfp6'": ("format", np.frombuffer(b"nvfp6", np.uint8)),
    "swizzled is 2": ("swizzled", np.array(2, np.uint8)),
    "scales has shape (1, 3); (1, 2) is": ("scales", np.zeros((1, 3), np.uint8)),
}


@pytest.mark.parametrize("message", BAD_ENTRIES)
def test_bad_entries(message):
    key, value = BAD_ENTRIES[message]
    state = safetensors.numpy.load(file_of(VERSION_2_ENTRIES)) | {"w." + key: value}
    present = {name: entry for name, entry in state.items() if entry is not None}
    with pytest.raises(tt.InvalidArgument, match="^" + re.escape(message)):
        tt.BlockScaled.from_state_dict(present, "w.")
