"""Taking turns at measuring, and printing what came of it."""

import random
import statistics
import time


def seconds(work, times=1):
    start = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - start) / times


def compare(title, unit, contenders, rounds=7):
    """Each contender gives one figure each round, after a round to warm up. Gives their medians."""
    samples = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds + 1):
        for name in order:
            samples[name].append(contenders[name]())
        random.shuffle(order)  # since each inherits the state of memory that the last one left
    medians = {name: statistics.median(values[1:]) for name, values in samples.items()}
    first = next(iter(medians))
    print(f"\n{title} ({unit}): median, range of {rounds} rounds, ratio to {first}")
    for name, (_, *values) in samples.items():
        spread = f"{figure(min(values))} - {figure(max(values))}"
        print(f"  {name:<34}{figure(medians[name]):>10}{spread:>24}{medians[name] / medians[first]:>9.2f}x", flush=True)
    return medians


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def target(what, value, *, least=None, most=None):
    is_met = value >= least if most is None else value <= most
    goal = f"at least {least:g}" if most is None else f"at most {most:g}"
    print(f"  {'met' if is_met else 'MISSED'}: {what} is {figure(value)}, to be {goal}", flush=True)
