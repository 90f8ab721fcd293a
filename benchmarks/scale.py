"""Ten times the usual size must cost no more than ten times as much."""

import psutil

from benchmarks.common import duration, row, seconds, words
from benchmarks.streams import together


def ten_times(setup):
    def requests(model, count):
        return together(model, [f"{count} {number}. Once upon a time" for number in range(count)], setup.size(16, 2))

    def prompt(model, count):
        return together(model, [words(model, count, count % 97)], 1)

    def turns(model, count):
        chat = model.chat(max_tokens=1)
        return seconds(lambda: [chat.send(f"{turn}?").wait() for turn in range(count)])

    workloads = [
        ("requests at once", requests, 16, None),
        ("tokens in a prompt", prompt, 2000, None),
        ("turns", turns, 100, 128),
    ]
    for name, work, usual, context in workloads:
        usual, results = setup.size(usual, 2), []
        with setup.load(context=context or setup.context) as model:
            for count in (usual, 10 * usual):
                results.append((work(model, count), psutil.Process().memory_info().rss / 2**20))
        (small, before), (large, after) = results
        ours, beside = f"{duration(large)}, {after:.0f} MiB", f"{usual:,}: {duration(small)}, {before:.0f} MiB"
        yield row(f"{10 * usual:,} {name}", ours, beside, f"{large / small:.1f} of it", "about 10", large < 11 * small)


ALL = [ten_times]
