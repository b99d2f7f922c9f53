"""Quant Core's developer commands. Each first installs what it needs; see docs/maintainers/development.md."""

import argparse
import signal
import sys
from collections.abc import Sequence

from devtools import REPOSITORY, DevError, say
from devtools.demo import demo
from devtools.demo_options import add_demo_options, check_demo_options
from devtools.drift import drift, newest_kitchen
from devtools.environment import prepare
from devtools.lint import lint
from devtools.windows import windows

# These commands hand all their arguments, --help included, to another program.
FORWARDED = {
    "test": ("-m", "pytest"),
    "bench": (str(REPOSITORY / "benchmarks" / "run.py"),),
    "quality": (str(REPOSITORY / "benchmarks" / "quality.py"),),
    "plans": (str(REPOSITORY / "scripts" / "plans.py"),),
    "templates": (str(REPOSITORY / "scripts" / "make_templates.py"),),
    "screenshots": (str(REPOSITORY / "scripts" / "make_screenshots.py"),),
}
# These commands compare with comfy-kitchen's own quantizer for 3 to 6 bits, which the pinned release lacks.
WITH_NEWEST_KITCHEN = ("bench", "quality")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="COMFYUI_ROOT selects another ComfyUI. QUANT_CORE_HOME moves the environment and the cached files.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    add_demo_options(commands.add_parser("demo", help="compare float, int8, 4-bit and Auto Quantize's pictures"))
    commands.add_parser("test", help="run the tests; further arguments go to pytest")
    newer = commands.add_parser("drift", help="run the main tests on newer releases of comfy-kitchen and the interface")
    newer.add_argument("--quick", action="store_true", help="only the kernels, and what the pinned comfy-kitchen lacks")
    commands.add_parser("windows", help="run the library's file tests under Wine; further arguments go to pytest")
    commands.add_parser("lint", help="run ruff, mypy, import-linter and deno's linter")
    commands.add_parser("templates", help="make the templates and their thumbnails in the real interface")
    commands.add_parser("screenshots", help="take the manual's pictures of the interface")
    commands.add_parser("bench", help="run the benchmarks; further arguments go to benchmarks/run.py")
    commands.add_parser("quality", help="measure quality against size; further arguments go to benchmarks/quality.py")
    commands.add_parser("plans", help="print Auto Quantize's default plan for real models and cards; takes --json")
    commands.add_parser("setup", help="only install, and print where everything is")
    return parser


def dispatch(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] in WITH_NEWEST_KITCHEN:
        with newest_kitchen(prepare()) as newest:
            return newest.run(*FORWARDED[arguments[0]], *arguments[1:])
    if arguments and arguments[0] == "windows":
        return windows(prepare(), arguments[1:])
    if arguments and arguments[0] in FORWARDED:
        return prepare().run(*FORWARDED[arguments[0]], *arguments[1:])
    options = build_parser().parse_args(arguments)
    if options.command == "demo":
        check_demo_options(options)
        return demo(prepare(), options)
    environment = prepare()
    if options.command == "drift":
        return drift(environment, options.quick)
    if options.command == "lint":
        return lint(environment)
    say(f"Python:  {environment.python}\nComfyUI: {environment.host}")
    return 0


def main(arguments: Sequence[str]) -> int:
    try:
        return dispatch(arguments)
    except (DevError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    # By default these signals skip all clean-up, which would leave the server running.
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
