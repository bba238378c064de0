"""`python -m benchmarks.autoscaling [DAY...]`: prints a Markdown table for each simulated day."""

import argparse
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

from benchmarks.autoscaling import comparisons, days
from benchmarks.autoscaling.fleet import ATTAINMENT, Result
from benchmarks.server import BenchmarkError

MINUTES = {
    "trace": 180,
    "surges": 40,
    "budget": 20,
    "bursts": 60,
    "long-prompts": 60,
    "small-bursts": 60,
    "small-long-prompts": 60,
}
_SEEDED = {"bursts": (days.bursts, 25), "long-prompts": (days.long_prompts, 20)}
"""With the peak rates at which they keep about as many workers busy as the day `trace`."""
_NEED_A_TRACE = ("trace", "surges", "budget")


def main() -> int:
    """Exits 1 if the trace cannot be read. A missed target is a result, and is shown."""
    arguments = _arguments()
    try:
        samples = days.read_trace(arguments.trace) if arguments.trace else []
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print("Simulated: an 8B model on H100s, with 2 s to the first token and 0.1 s between tokens.")
    with ProcessPoolExecutor() as pool:
        for name in arguments.days:
            seconds = 60 * (arguments.minutes or MINUTES[name])
            day = make_day(name, samples, seconds, arguments.seed)
            print(f"\n### {name}: {len(day[1].arrivals):,} requests in {seconds // 60} minutes\n")
            rows = _goodput(day, pool) if name == "budget" else _cost(day, pool)
            rows.insert(1, ["---"] * len(rows[0]))
            print("\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)
    return 0


def make_day(name: str, samples: list[days.Sample], seconds: int, seed: int) -> days.Day:
    if name == "trace":
        return days.swinging(days.levelled(samples), seconds, peak_rate=50)
    if name == "surges":
        return days.swinging(samples, seconds, peak_rate=25)
    if name == "budget":
        return comparisons.budget_day(samples, seconds)
    seeded, peak_rate = _SEEDED[name.removeprefix("small-")]
    if name.startswith("small-"):
        return seeded(seed, seconds, peak_rate=10, mix_swing=1)
    return seeded(seed, seconds, peak_rate)


def _cost(day: days.Day, pool: Executor) -> list[list[str]]:
    searches = comparisons.smallest_fixed, comparisons.foresight, comparisons.hpa
    running = [pool.submit(search, day) for search in (comparisons.autoscaler, *searches)]
    ours, *others = (future.result() for future in running)
    rows = [["Policy", "Attainment", "GPU-hours", "The autoscaler's against these", "Target"]]
    rows.append([*_cells(ours), "", _verdict(f"≥ {ATTAINMENT:.0%}", ours.attainment >= ATTAINMENT)])
    for other, most in zip(others, (0.7, 1.25, None), strict=True):
        ratio = ours.gpu_hours / other.gpu_hours
        verdict = _verdict(f"≤ {most}×", ratio <= most) if most else ""
        rows.append([*_cells(other), f"{ratio:.2f}×", verdict])
    return rows


def _goodput(day: days.Day, pool: Executor) -> list[list[str]]:
    running = [pool.submit(comparisons.on_a_budget, day, switches) for switches in (True, False)]
    fixed = pool.submit(comparisons.best_split, day).result()
    switching, restarting = (future.result() for future in running)
    rows = [["Policy", "Attainment", "GPU-hours", "Goodput, requests/s", "Ratio", "Target"]]
    for result in (switching, restarting, fixed):
        ratio = result.met / max(fixed.met, 1)
        verdict = _verdict("≥ 1.3×", ratio >= 1.3) if result is switching else ""
        rows.append(
            [*_cells(result), f"{result.met / day[1].seconds:.1f}", f"{ratio:.2f}×", verdict]
        )
    return rows


def _cells(result: Result) -> list[str]:
    return [result.policy, f"{result.attainment:.1%}", f"{result.gpu_hours:.2f}"]


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.autoscaling")
    parser.add_argument("days", nargs="*", metavar="DAY", help=f"of {', '.join(MINUTES)}")
    parser.add_argument("--trace", type=Path, help="a CSV file of the Azure LLM inference traces")
    parser.add_argument("--minutes", type=int, help="the length of half a day, from 2 to 720")
    parser.add_argument("--seed", type=int, default=1, help="of the seeded days; default: 1")
    arguments = parser.parse_args()
    for name in arguments.days:
        if name not in MINUTES:
            parser.error(f"no day is named {name}; choose from {', '.join(MINUTES)}")
        if name in _NEED_A_TRACE and not arguments.trace:
            parser.error(f"the day {name} is built from a trace; pass --trace FILE")
    if arguments.minutes is not None and not 2 <= arguments.minutes <= 720:
        parser.error("--minutes must be from 2 to 720")
    possible = [name for name in MINUTES if arguments.trace or name not in _NEED_A_TRACE]
    arguments.days = arguments.days or possible
    return arguments


if __name__ == "__main__":
    sys.exit(main())
