"""Ten times the usual size must cost no more than twelve times as much."""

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

    def queue(model, count):
        def submit_and_cancel():
            replies = model.generate_many([[260]] * count, max_tokens=-1, ignore_eos=True)
            for reply in reversed(replies):
                reply.cancel()
            for reply in replies:
                reply.wait()

        return seconds(submit_and_cancel)

    def history(model, count):
        messages = [
            {"role": role, "content": f"Line {at}."} for at in range(count // 2) for role in ("user", "assistant")
        ]
        return seconds(lambda: model.chat(messages=messages).send("Hi", max_tokens=1).wait())

    def choices(model, count):
        prompt = [260 + count] * setup.size(1_000_000, 1000)
        return seconds(lambda: model.generate(prompt, n=count, max_tokens=4, ignore_eos=True).wait())

    workloads = [
        ("requests, queued and cancelled", queue, 3200, 128),
        ("messages in a history", history, 10_000, 128),
        ("choices for a prompt of a million tokens", choices, 6, 128),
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
        met = large <= 12 * small and after <= 12 * before
        yield row(f"{10 * usual:,} {name}", ours, beside, f"{large / small:.1f} of it", "at most 12", met)


ALL = [ten_times]
