"""Print a digest of each kernel's machine code, or compare the digests with saved ones.

A change that only moves or renames kernel code must leave them all as they were:

    python tools/sass_digests.py --sample > before.txt
    TRUETILE_KERNEL_DIR=kernels python tools/sass_digests.py --sample --compare before.txt

It compiles the kernels of the truetile that Python imports, and needs NVRTC but no GPU.
Digests are comparable only between runs with the same NVRTC.
"""

import argparse
import hashlib
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

# With the auxiliary kernels, these instantiate every kernel template and policy.
SAMPLE = (
    "sm90_attention_forward_bf16_d64_v64_192x128_softcap_alibi_2cta",
    "sm90_attention_forward_bf16_d256_v256_128x80_2cta",
    "sm90_attention_forward_fp16_d128_v128_128x128_dropout",
    "sm90_attention_backward_dq_bf16_d128_v128_128x128_dropout",
    "sm90_attention_backward_dq_fp16_d64_v64_192x96_softcap_alibi_2cta",
    "sm90_attention_backward_dkdv_bf16_d128_v128_128x64_2cta",
    "sm90_attention_backward_dkdv_bf16_d192_v192_64x64_2cta",
    "sm90_attention_backward_dkdv_fp16_d256_v256_64x48_dropout",
    "sm90_attention_backward_fused_bf16_d128_v128_128x64_2cta",
    "sm90_paged_attention_bf16_d128_v128",
    "sm90_paged_attention_bf16_e4m3_d256_v256_softcap_alibi",
    "sm90_mla_decode_bf16_e4m3",
    "sm90_mla_decode_fp16_many_2cta",
    "sm90_sparse_attention_bf16_e4m3_d576",
    "sm90_sparse_attention_fp16_d512",
    "sm90_key_scores_h64_q4",
    "sm90_gemm_fp8_m256_2cta",
    "sm90_gemm_fp8_by_block_n256_2cta",
    "sm90_gemm_fp8_by_column_m32",
    "sm90_gemm_skinny_fp8_m16",
    "sm90_gemm_skinny_mxfp8_m16",
    "sm90_gemm_skinny_nvfp4_m16",
    "sm90_gemm_wide_fp8_m128",
    "sm90_gemm_wide_mxfp4_m32",
    "sm90_gemm_wide_nvfp4_repacked_m128_n192",
    "sm90_gemm_wide_mxfp8_m256_2cta",
    "sm80_attention_forward_bf16_d128_v128_128x48",
    "sm80_attention_forward_fp16_d64_v64_64x48_dropout",
    "sm80_attention_backward_dq_bf16_d128_v128_128x32",
    "sm80_attention_backward_dkdv_fp16_d256_v256_64x32_dropout",
    "sm80_attention_backward_fused_bf16_d128_v128_64x64",
    "sm80_paged_attention_bf16_e4m3_d64_v64_128x64",
    "sm80_mla_decode_bf16_e4m3_many",
    "sm80_sparse_attention_bf16_e4m3_many",
    "sm80_key_scores",
    "sm80_gemm_mxfp8_m16",
    "sm80_gemm_nvfp4_m128",
)


def machine_code(cache_entry: bytes) -> bytes:
    """Return the executable sections of the ELF64 cubin in a cache entry, without their names."""
    cubin = cache_entry[cache_entry.index(b"\x7fELF") :]
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = (
        struct.unpack_from("<8xQ8xQQ", cubin, table + i * entry_bytes) for i in range(count)
    )
    executable = 0x4
    return b"".join(cubin[at : at + size] for flags, at, size in sections if flags & executable)


def digests(arch: str, warm_options: list[str]) -> dict[str, str]:
    """Compile the chosen kernels, and return their digests by 'architecture/name'."""
    with tempfile.TemporaryDirectory() as folder:
        warm = [sys.executable, "-m", "truetile", "warm", "--arch", arch, "--output", folder]
        subprocess.run([*warm, *warm_options], stdout=subprocess.DEVNULL, check=True)
        code = {path.stem: machine_code(path.read_bytes()) for path in Path(folder).glob("*.cubin")}
    return {
        f"{arch}/{stem.rpartition('-')[2]}": hashlib.sha256(text).hexdigest()[:16]
        for stem, text in code.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Other options, such as --match TEXT, --only and --jobs, go to `truetile warm`.",
    )
    parser.add_argument("--arch", nargs="+", default=["sm_90"], help="default: sm_90")
    parser.add_argument("--sample", action="store_true", help="about 50 kernels of sm_90")
    parser.add_argument("--compare", type=Path, metavar="FILE", help="the output of an earlier run")
    options, warm_options = parser.parse_known_args()
    if options.sample:
        warm_options += ["--match", *SAMPLE]
    lines = options.compare.read_text().splitlines() if options.compare else []
    saved = dict(line.split() for line in lines)

    found: dict[str, str] = {}
    for arch in options.arch:
        found |= digests(arch, warm_options)
    if options.compare is None:
        print(*(f"{name} {digest}" for name, digest in sorted(found.items())), sep="\n")
        return 0
    changed = [name for name in sorted(found) if found[name] != saved.get(name)]
    for name in changed:
        print("differs:" if name in saved else "new:", name)
    print(
        f"{len(found) - len(changed)} of {len(found)} kernels are identical; "
        f"{len(saved.keys() - found.keys())} saved ones were not compiled"
    )
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
