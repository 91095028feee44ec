"""Runs each scenario for each of its contestants, and prints one JSON line per result.

The exit code is 1 if a scenario could not finish, or if any start was missing, repeated, early or mismatched.
"""

import argparse
import json
import shlex
import sys
import traceback
from pathlib import Path

from bench.plot import plot_lateness
from bench.scenarios import SCENARIOS
from bench.trial import Options, Trial

BROKEN_PROMISES = ("missing", "repeated", "early", "mismatched")


def scenario_and_size(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    if name not in SCENARIOS:
        raise argparse.ArgumentTypeError(f"there is no scenario {name!r}; --help lists them")
    if size and not (size.isdecimal() and int(size)):
        raise argparse.ArgumentTypeError(f"the size of {name} must be a positive whole number")
    return name, int(size or SCENARIOS[name].size)


def parse_arguments() -> argparse.Namespace:
    listing = (
        f"  {name}={scenario.size} ({', '.join(scenario.contestants)})\n      {scenario.measure.__doc__}"
        for name, scenario in SCENARIOS.items()
    )
    parser = argparse.ArgumentParser(
        prog="tests/bench/run",
        description=__doc__,
        epilog="scenarios, with their default size and contestants:\n" + "\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option = parser.add_argument
    option("scenarios", nargs="+", type=scenario_and_size, metavar="SCENARIO[=SIZE]")
    option("--only", type=lambda text: text.split(","), metavar="A,B", help="run only these contestants")
    option("--seconds", type=int, default=5, help="how long a steady load or an idle spell lasts (default 5)")
    option("--history", type=int, default=0, metavar="N", help="join: measure again once N events have passed")
    option("--plot", type=Path, metavar="FILE.svg", help="draw the lateness of each burst")
    option("--serve", type=shlex.split, default=[], metavar="FLAGS", help="more for each node: --serve='--lease 2s'")
    arguments = parser.parse_args()
    known = {contestant for name, _ in arguments.scenarios for contestant in SCENARIOS[name].contestants}
    if unknown := set(arguments.only or ()) - known:
        parser.error(f"no contestant {', '.join(unknown)} here; choose from {', '.join(sorted(known))}")
    return arguments


def run_trial(name: str, trial: Trial) -> bool:
    """Prints its results, and returns whether all of them are sound."""
    sound = True
    with trial:
        try:
            for result in SCENARIOS[name].measure(trial):
                heading = {"scenario": name, "contestant": trial.contestant, "size": trial.size}
                print(json.dumps(heading | result), flush=True)
                sound &= not any(result.get(count) for count in BROKEN_PROMISES)
        except Exception:
            print(f"{name} failed for {trial.contestant}\n{traceback.format_exc()}{trial.logs()}", file=sys.stderr)
            return False
    return sound


def main() -> int:
    arguments = parse_arguments()
    options = Options(arguments.seconds, arguments.history, arguments.serve)
    sound, curves = True, {}
    for name, size in arguments.scenarios:
        for contestant in SCENARIOS[name].contestants:
            if not arguments.only or contestant in arguments.only:
                trial = Trial(contestant, size, options)
                sound &= run_trial(name, trial)
                if trial.lateness:
                    curves[f"{trial.label}, {name} of {size:,}"] = trial.lateness
    if arguments.plot and curves:
        plot_lateness(curves, arguments.plot)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
