"""Check that this machine can run a config's Engine: GPUs, compilers, disk and memory."""

import argparse
import textwrap


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a Serve config, or a shipped one's name")


def run(arguments: argparse.Namespace) -> int:
    from app.config.document import load_config
    from app.doctor.node import inspect_node
    from app.doctor.preflight import Verdict, examine
    from app.doctor.tiers import examine_tiers

    settings = load_config(arguments.config).settings
    if not settings.needs_gpus:
        print(f"The {settings.worker} worker needs no GPU, so there is nothing to check.")
        return 0
    node = inspect_node()
    findings = [*examine(settings, node), *examine_tiers(settings, node)]
    for subject, verdict, text in findings:
        label = f"{verdict.value:5} {subject:15} "
        lines = textwrap.wrap(text, 78, break_long_words=False, break_on_hyphens=False)
        print(label + f"\n{' ' * len(label)}".join(lines))
    failed = any(finding.verdict is Verdict.FAIL for finding in findings)
    print(f"\nThis machine {'cannot run' if failed else 'passes the checks for'} {settings.model}.")
    return int(failed)
