"""Time named suites, or one shape, beside the peers that are installed."""

import argparse
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

import truetile as tt
from truetile.cli.bench_files import BenchFiles, chart_path
from truetile.cli.files import output_file
from truetile.cli.options import add_device, not_negative, positive, print_facts
from truetile.testing.arrays import DTYPES
from truetile.testing.attention import Case
from truetile.testing.bench import charts, compile_ahead, default_peers, run_suite
from truetile.testing.bench.latency import measure_latency
from truetile.testing.bench.report import PEER_NAMES, Report
from truetile.testing.bench.suites import SERVING, SUITES, WHOLE_TABLE
from truetile.testing.bench.tables import as_standings, as_table, visible
from truetile.testing.bench.transformers import as_facts, measure_transformers
from truetile.testing.eight_bits import FastCase
from truetile.testing.formats import SPECIFICATIONS
from truetile.testing.gemm import ACTIVATION_DTYPES, GemmCase
from truetile.testing.machine import Machine
from truetile.testing.mla import MlaCase
from truetile.testing.paged import PagedCase
from truetile.testing.quantize import QuantizeCase
from truetile.testing.timing import (
    QUERY_GAIN,
    Bench,
    Ceilings,
    Result,
    TimedCase,
    time_on_cpu,
    time_on_gpu,
    time_sustained,
)

SUITE_NAMES = (*SUITES, "latency", "transformers", "all")
SIZE_FLAGS = {
    "batch": "default 1",
    "seq_len": "queries",
    "kv_len": "keys; default: --seq-len",
    "heads": "default 16, or 32 with --cache-len, or 128 with --mla",
    "kv_heads": "default: --heads, or 8 where that is left out with --cache-len",
    "head_dim": "default 128",
    "value_dim": "default: --head-dim",
}
SWITCHES = ("causal", "sinks", "alibi", "backward", "deterministic")
SHAPE_FLAGS = (*SIZE_FLAGS, *SWITCHES, "dtype", "window", "softcap")
PAGED_FLAGS = ("page_size", "random_lengths", "fp8", "mla")
NOT_FOR_MLA = ("kv_heads", "head_dim", "value_dim", "window", "softcap", "sinks", "alibi")
BLOCK_FLAGS = ("gemm", "quantize", "format", "activations", "swizzled", "fast", "prepared")
METHOD_FLAGS = ("two_cta", "sustained", "query_gain")
TIMING_FLAGS = (*METHOD_FLAGS, "lengths", *SHAPE_FLAGS, *PAGED_FLAGS, *BLOCK_FLAGS)


def _gain(value: str) -> float:
    with suppress(ValueError):
        if 0.001 <= float(value) <= 1000:
            return float(value)
    raise argparse.ArgumentTypeError(f"{value} is not a number from 0.001 to 1000")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites", nargs="*", metavar="suite", help=f"{', '.join(SUITE_NAMES)}; default: dense"
    )
    add_device(parser)
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEER_NAMES,
        help="default: every installed one but flex and sdpa; on a CPU, sdpa bf16",
    )
    parser.add_argument(
        "--query-gain",
        type=_gain,
        metavar="X",
        help=f"what attention's normal q is multiplied by; default {QUERY_GAIN:g}, "
        "which makes logits as peaked as a trained model's",
    )
    parser.add_argument("--two-cta", choices=("auto", "on", "off"), help="override the planner")
    parser.add_argument("--sustained", action="store_true", help="hold the GPU at its power limit")
    parser.add_argument("--json", type=output_file, metavar="FILE")
    parser.add_argument("--csv", type=output_file, metavar="FILE")
    parser.add_argument("--markdown", type=output_file, metavar="FILE", help="tables and a summary")
    parser.add_argument(
        "--plot",
        type=chart_path,
        metavar="PATH",
        help="a folder for every chart, or an .svg or .png file for the overview; needs matplotlib",
    )
    parser.add_argument(
        "--load",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="time nothing, and report from what --json wrote; later files replace earlier cases",
    )

    shape = parser.add_argument_group(
        "an attention shape of your own, which needs --seq-len or --lengths"
    )
    for flag, meaning in SIZE_FLAGS.items():
        shape.add_argument(f"--{flag.replace('_', '-')}", type=positive, metavar="N", help=meaning)
    shape.add_argument(
        "--lengths", nargs="+", type=positive, metavar="N", help="a packed batch of these sequences"
    )
    shape.add_argument("--dtype", choices=DTYPES, help="default bfloat16")
    shape.add_argument(
        "--window", nargs=2, type=int, metavar=("LEFT", "RIGHT"), help="-1: no bound"
    )
    shape.add_argument("--softcap", type=float)
    for flag in SWITCHES:
        shape.add_argument(f"--{flag}", action="store_true")

    paged = parser.add_argument_group("the same shape, causal, over a paged cache")
    paged.add_argument(
        "--cache-len",
        type=not_negative,
        metavar="N",
        help="tokens before the --seq-len new ones, of which there is 1 by default",
    )
    paged.add_argument(
        "--page-size", type=positive, metavar="N", help="default 16, or 64 with --mla"
    )
    paged.add_argument(
        "--random-lengths",
        action="store_true",
        help="draw each request's two lengths, up to those given",
    )
    paged.add_argument("--fp8", action="store_true", help="an e4m3 cache")
    paged.add_argument("--mla", action="store_true", help="mla_decode, on a latent cache")

    blocks = parser.add_argument_group("a block-scaled shape of your own")
    blocks.add_argument("--gemm", nargs=3, type=positive, metavar=("M", "N", "K"))
    blocks.add_argument("--quantize", nargs=2, type=positive, metavar=("ROWS", "K"))
    blocks.add_argument(
        "--format", choices=SPECIFICATIONS, help="of weights or result; default mxfp8"
    )
    blocks.add_argument(
        "--activations", choices=(*SPECIFICATIONS, *ACTIVATION_DTYPES), help="default: --format"
    )
    blocks.add_argument("--swizzled", action="store_true")
    blocks.add_argument("--fast", action="store_true")
    blocks.add_argument("--prepared", action="store_true", help="call the weights' prepare() first")


def _refuse(options: argparse.Namespace, flags: tuple[str, ...], complaint: str) -> None:
    for flag in flags:
        if getattr(options, flag):
            raise tt.InvalidArgument(f"--{flag.replace('_', '-')} {complaint}")


def _widths_and_scores(options: argparse.Namespace, heads: int, kv_heads: int) -> dict[str, Any]:
    """`heads` and `kv_heads` are the defaults."""
    head_dim = options.head_dim or 128
    return {
        "heads": options.heads or heads,
        "kv_heads": options.kv_heads or options.heads or kv_heads,
        "head_dim": head_dim,
        "value_dim": options.value_dim or head_dim,
        "dtype": options.dtype or "bfloat16",
        "window": tuple(None if bound == -1 else bound for bound in options.window or (-1, -1)),
        **{flag: getattr(options, flag) for flag in ("softcap", *SWITCHES)},
    }


def _own_paged_widths(options: argparse.Namespace) -> PagedCase:
    if options.mla:
        _refuse(options, NOT_FOR_MLA, "does not go with --mla")
        return MlaCase(heads=options.heads or MlaCase.heads, dtype=options.dtype or "bfloat16")
    fields = _widths_and_scores(options, SERVING.heads, SERVING.kv_heads)
    fields.update(causal=True)
    return replace(SERVING, **fields)


def _own_paged_case(options: argparse.Namespace) -> PagedCase:
    refused = ("lengths", "kv_len", "backward", "deterministic")
    _refuse(options, refused, "does not go with --cache-len")
    batch, new, cached = options.batch or 1, options.seq_len or 1, options.cache_len
    case = _own_paged_widths(options)
    page_size = options.page_size or case.page_size
    if batch * (new + cached + page_size) >= 2**31:
        raise tt.InvalidArgument("the requests need more slots than 32-bit indices hold")
    lengths = [(new, cached)] * batch
    if options.random_lengths:
        draw = random.Random(0).randint
        fewest = 1 if case.ragged else new
        lengths = [(draw(fewest, new), draw(min(1, cached), cached)) for _ in lengths]
    case = replace(case, page_size=page_size, fp8_scales="float" if options.fp8 else None)
    return case.serve([(queries, queries + earlier) for queries, earlier in lengths])


def _own_case(options: argparse.Namespace) -> Case | None:
    if options.cache_len is not None:
        return _own_paged_case(options)
    _refuse(options, PAGED_FLAGS, "needs --cache-len as well")
    if options.lengths:
        _refuse(options, ("batch", "seq_len", "kv_len"), "does not go with --lengths")
        if sum(options.lengths) >= 2**31:
            raise tt.InvalidArgument("--lengths add up to more than 32-bit offsets hold")
    elif options.seq_len is None:
        _refuse(options, SHAPE_FLAGS, "needs --seq-len or --lengths as well")
        return None
    if not options.backward:
        _refuse(options, ("deterministic",), "needs --backward as well: forward always is")
    lengths = options.seq_len, options.kv_len or options.seq_len
    case = Case(options.batch or 1, *lengths, **_widths_and_scores(options, 16, 16))
    return case.pack(options.lengths) if options.lengths else case


def _own_block_scaled_cases(options: argparse.Namespace) -> Iterator[TimedCase]:
    format = options.format or "mxfp8"
    if options.gemm:
        m, n, k = options.gemm
        layout = "ab" if options.swizzled else ""
        a = options.activations or format
        yield GemmCase(m, n, k, a, format, layout, fast=options.fast, prepared=options.prepared)
    else:
        _refuse(options, ("activations", "fast", "prepared"), "needs --gemm as well")
    if options.quantize:
        yield QuantizeCase(tuple(options.quantize), format, swizzled=options.swizzled)
    elif not options.gemm:
        _refuse(options, ("format", "swizzled"), "needs --gemm or --quantize as well")


def _chosen_cases(options: argparse.Namespace, machine: Machine) -> dict[str, list[TimedCase]]:
    for name in options.suites:
        if name not in SUITE_NAMES:
            raise tt.InvalidArgument(f"suite is {name!r}; {', '.join(SUITE_NAMES)} are accepted")
    own = [case for case in (_own_case(options), *_own_block_scaled_cases(options)) if case]
    given = options.suites or ([] if own else ["dense"])
    names = [name for each in given for name in (WHOLE_TABLE if each == "all" else [each])]
    # The error of fast=True grows with the logits, and its limit is set for the default ones.
    left_out = FastCase if (options.query_gain or QUERY_GAIN) > QUERY_GAIN else ()
    suites = {
        name: [case for case in SUITES[name](machine.on_gpu) if not isinstance(case, left_out)]
        for name in names
        if name in SUITES
    }
    return suites | ({"shape": own} if own else {})


def _measure_outside_suites(options: argparse.Namespace, machine: Machine) -> dict[str, Any]:
    facts: dict[str, Any] = machine.describe()
    print_facts(facts)
    if "latency" in options.suites:
        facts["latency_us"] = measure_latency(machine)
        print("\nlatency")
        print_facts({name: f"{us:,.1f} us" for name, us in facts["latency_us"].items()})
    if "transformers" in options.suites:
        with tt.config(two_cta=options.two_cta):
            facts["transformers"] = measure_transformers(machine)
        print("\ntransformers")
        print_facts(as_facts(facts["transformers"]))
    return facts


def _measure(options: argparse.Namespace, files: BenchFiles) -> Report:
    machine = Machine.choose(options.device)
    suites = _chosen_cases(options, machine)
    files.check(suites)
    if options.sustained and not machine.on_gpu:
        raise tt.Unsupported("--sustained is for GPUs, and this run is on the CPU")

    facts = _measure_outside_suites(options, machine)
    if machine.on_gpu:
        with tt.config(two_cta=options.two_cta):
            compile_ahead(machine, [c for name in suites if name in SUITES for c in suites[name]])
    ceilings = Ceilings.measure(machine)
    print(
        f"\nceilings: {ceilings.flops_per_second / 1e12:.3g} TFLOP/s in a matrix product, "
        f"{ceilings.bytes_per_second / 1e9:.0f} GB/s in a read, "
        f"{ceilings.copy_bytes_per_second / 1e9:.0f} GB/s in a copy"
    )
    gpu_clock = time_sustained if options.sustained else time_on_gpu
    peers = default_peers(machine) if options.peers is None else options.peers
    gain = options.query_gain or QUERY_GAIN
    bench = Bench(machine, gpu_clock if machine.on_gpu else time_on_cpu, ceilings, peers, gain)
    facts |= {"ceilings": asdict(ceilings), "sustained": options.sustained, "query_gain": gain}
    results: dict[str, list[Result]] = {}
    for name, cases in suites.items():
        progress = tqdm(cases, desc=name, unit="case", leave=False, disable=None)
        try:
            with tt.config(two_cta=options.two_cta):
                for result in run_suite(progress, bench):
                    results.setdefault(name, []).append(result)
        finally:
            if results:
                files.keep(Report.of_run(facts, results))
        print(f"\n{name}\n{as_table(results[name])}", flush=True)
    return Report.of_run(facts, results)


def _load(options: argparse.Namespace, files: BenchFiles) -> Report:
    complaint = "does not go with --load, which times nothing"
    _refuse(options, TIMING_FLAGS, complaint)
    for flag in ("peers", "cache_len"):  # which may be empty, and 0
        if getattr(options, flag) is not None:
            raise tt.InvalidArgument(f"--{flag.replace('_', '-')} {complaint}")
    if options.suites:
        raise tt.InvalidArgument(f"the suite {options.suites[0]!r} {complaint}")
    report = Report.merge([Report.load(path) for path in options.load])
    files.check(report.suites)
    print_facts({visible(k): visible(v) for k, v in report.facts.items() if isinstance(v, str)})
    for name, results in report.suites.items():
        print(f"\n{visible(name)}\n{as_table(results)}")
    return report


def run(options: argparse.Namespace) -> int:
    if options.plot:
        charts.require_matplotlib()
    files = BenchFiles(options)
    try:
        report = (_load if options.load else _measure)(options, files)
        files.finish(report)
    except BaseException:
        files.give_up()
        raise
    if standings := as_standings(report):
        print(f"\n{standings}")
    return 0
