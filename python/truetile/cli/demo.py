"""Run one attention call, and show its kernel, error and speed."""

import argparse

import truetile as tt
from truetile.cli.options import add_device, print_facts
from truetile.testing.attention import Case
from truetile.testing.machine import Machine, why_no_gpu
from truetile.testing.timing import time_on_cpu, time_on_gpu


def add_options(parser: argparse.ArgumentParser) -> None:
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    machine = Machine.choose(options.device)
    batch, length = (4, 4096) if machine.on_gpu else (1, 1024)
    case = Case(batch, length, length, 16, 16, 128, 128, causal=True)
    arguments = case.arguments(machine)
    error = case.spot_check(arguments, {})["out"]
    plan = tt.explain(tt.attention, **arguments)
    seconds = (time_on_gpu if machine.on_gpu else time_on_cpu)(lambda: tt.attention(**arguments))

    facts = {"device": machine.name}
    if options.device == "auto" and not machine.on_gpu:
        facts["no GPU"] = str(why_no_gpu())
    facts["problem"] = plan.problem
    facts["kernel"] = f"{plan.kernel} ({plan.reason})"
    facts["error"] = (
        f"{error.found:.1e} against float64 (plain bfloat16 attention: {error.limit / 2:.1e})"
    )
    facts["speed"] = f"{seconds * 1e6:,.0f} us, {case.cost().flops / seconds / 1e12:.3g} TFLOP/s"
    print_facts(facts)
    return 0
