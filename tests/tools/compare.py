"""Show where the simulated allocations and real PyTorch's part.

    python -m tests.tools.compare resnet50 resnet50.onnx mode=train batch=32 precision=amp-bf16

The first argument names a model in `tests.tools.zoo`, and the rest after the file are Scenario's fields. Each line
has the MiB allocated so far in both runs, then the request: `-` only the real run made it, `+` only the simulation.
"""

import argparse
from difflib import SequenceMatcher
from itertools import accumulate

import calc
from calc.core.units import MIB
from calc.devices import find_card
from tests import drycuda
from tests.traces import traced

CARDS = {"a100-80gb": "a100", "t4": "t4"}


def recorded(name, settings):
    from tests.tools.zoo import ZOO

    return ZOO[name].measure(calc.Scenario(**settings), record=True).events


def simulated(path, scenario):
    _, (events, *_) = traced(calc.load(path), scenario, find_card(scenario.gpu))
    return [
        (buffer.size if allocates else -buffer.size, f"{moment.step} {moment.phase} {moment.layer}", buffer.stream)
        for buffer, allocates, moment in events
    ]


def comparable(events, least):
    """Without small requests, and with each run of frees sorted: their order changes nothing. The last run goes."""
    kept, frees = [], []
    for event in (event for event in events if abs(event[0]) >= least):
        if event[0] < 0:
            frees.append(event)
        else:
            kept += [*sorted(frees), event]
            frees = []
    return kept


def differences(real, ours, context=2):
    """Lines that show the stretches in which two lists of events differ."""
    sizes = [[event[0] for event in events] for events in (real, ours)]
    totals = [[0, *accumulate(each)] for each in sizes]
    for group in SequenceMatcher(None, *sizes, autojunk=False).get_grouped_opcodes(context):
        for tag, real_start, real_stop, our_start, our_stop in group:
            if tag == "equal":
                rows = [(" ", i + 1, i - real_start + our_start + 1) for i in range(real_start, real_stop)]
            else:
                rows = [("-", i + 1, our_start) for i in range(real_start, real_stop)]
                rows += [("+", real_stop, j + 1) for j in range(our_start, our_stop)]
            for sign, i, j in rows:
                size = (ours[j - 1] if sign == "+" else real[i - 1])[0]
                places = [real[i - 1][1]] * (sign != "+") + [ours[j - 1][1]] * (sign != "-")
                yield f"{totals[0][i] / MIB:8.1f} {totals[1][j] / MIB:8.1f} {sign} {size:+13,} {' | '.join(places)}"
        yield ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("file")
    parser.add_argument("settings", nargs="*", metavar="field=value")
    parser.add_argument("--least", type=int, default=MIB, help="leave out requests of fewer bytes")
    options = parser.parse_args()
    settings = {"gpu": "a100-80gb", "batch": 8} | dict(setting.split("=") for setting in options.settings)
    scenario = calc.Scenario(**settings)
    cards = [CARDS[scenario.gpu]] * (scenario.gpus if scenario.strategy == "data-parallel" else 1)
    real = drycuda.call(recorded, options.name, settings, cards=cards)
    ours = simulated(options.file, scenario)
    print(*differences(comparable(real, options.least), comparable(ours, options.least)), sep="\n")


if __name__ == "__main__":
    main()
