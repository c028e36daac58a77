"""Check every op against the reference on this machine's device.

The report goes to standard output; paste it into a bug.
"""

import argparse

from .. import selftest
from ..build import target as targets
from ._device import add_device_argument, chosen_device
from .doctor import show, show_versions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--expect", metavar="TARGET", help="fail unless the device is this target")


def run(args: argparse.Namespace) -> int:
    device = chosen_device(args)
    arch = targets.of_device(device).arch
    show_versions(device)
    show("target", arch)
    if args.expect not in (None, arch):
        raise RuntimeError(f"expected a device of target {args.expect}, found {arch}")
    checks, failed = selftest.all_checks(), 0
    selftest.build_ahead(checks, device)
    for check in checks:
        failure = selftest.failure_of(check, device)
        failed += failure is not None
        show("FAILED" if failure else "ok", f"{check.op}  {check.variant}".rstrip())
        if failure:
            show("", failure)
    print(f"{len(checks) - failed} of {len(checks)} checks agree with the reference")
    return 1 if failed else 0
