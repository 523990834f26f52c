import copy
import io
import json
import pickle
import re

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import truetile as tt
from operands import FORMATS, OWN_DTYPES, random_quantized, values_of

LIBRARIES = [safetensors.torch, safetensors.numpy]

# A file of version 1, which every release must load: leave its bytes as they are.
VERSION_1_ENTRIES = {
    "w.global_scale": ("F32", [], b"\x00\x00\x00\x3f"),
    "w.version": ("I32", [], b"\x01\x00\x00\x00"),
    "w.data": ("U8", [1, 10], b"\x21\x43\x65\x87\xa9\xcb\xed\x0f\x72\xf1"),
    "w.format": ("U8", [5], b"nvfp4"),
    "w.scales": ("U8", [1, 2], b"\x40\x50"),
    "w.swizzled": ("U8", [], b"\x00"),
}
VERSION_1_VALUES = [[0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6, 0, 4, 24, 2, -24]]


def version_1_file():
    header, body = {}, b""
    for name, (dtype, shape, content) in VERSION_1_ENTRIES.items():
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


@pytest.mark.parametrize("library", LIBRARIES)
def test_version_1_is_read_and_written(library):
    t = tt.BlockScaled.from_state_dict(library.load(version_1_file()), "w.")
    assert tt.dequantize(t, "float32").tolist() == VERSION_1_VALUES
    written = safetensors.deserialize(library.save(t.state_dict("w.")))
    assert {name: (e["dtype"], e["shape"], e["data"]) for name, e in written} == VERSION_1_ENTRIES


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


def through_torch_save(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    with torch.serialization.safe_globals([tt.BlockScaled]):
        return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("format", FORMATS)
def test_pickles_and_copies(device, format):
    t = random_quantized(device, (5, 80), format, swizzled=True)
    shallow, deep = copy.copy(t), copy.deepcopy(t)
    for found in (shallow, deep, pickle.loads(pickle.dumps(t)), through_torch_save(t)):
        assert_same(found, t)
    assert shallow.data.data_ptr() == t.data.data_ptr() != deep.data.data_ptr()


def test_an_unknown_version_is_refused_before_anything_else():
    with pytest.raises(tt.Unsupported, match=r"tensors\['w.version'\] is 2; .* reads version 1"):
        tt.BlockScaled.from_state_dict({"w.version": np.array(2, np.int32)}, "w.")


BAD_ENTRIES = {
    "tensors['w.version'] is missing; the entries of state_dict(prefix='w.')": ("version", None),
    "tensors['w.scales'] is missing": ("scales", None),
    "tensors['w.data'] has dtype float32; uint8 is": ("data", np.zeros((1, 10), "f")),
    "tensors['w.format'] has type str": ("format", "nvfp4"),
    "format is 'nvfp6'": ("format", np.frombuffer(b"nvfp6", np.uint8)),
    "swizzled is 2": ("swizzled", np.array(2, np.uint8)),
    "scales has shape (1, 3); (1, 2) is": ("scales", np.zeros((1, 3), np.uint8)),
}


@pytest.mark.parametrize("message", BAD_ENTRIES)
def test_bad_entries(message):
    key, value = BAD_ENTRIES[message]
    state = safetensors.numpy.load(version_1_file()) | {"w." + key: value}
    present = {name: entry for name, entry in state.items() if entry is not None}
    with pytest.raises(tt.InvalidArgument, match="^" + re.escape(message)):
        tt.BlockScaled.from_state_dict(present, "w.")
