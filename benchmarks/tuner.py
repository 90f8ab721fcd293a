"""The tuner's generation, beside a loop over `Llama` with the same trials."""

import tempfile
from unittest import mock

from benchmarks import peers
from benchmarks.common import duration, row, seconds, sooner, words
from unspool.tuning import tune
from unspool.tuning.evaluation.generators import LocalGenerator

_FIVE = ["temperature", "top_k", "top_p", "min_p", "repeat_penalty"]


def generation(setup):
    trials, length, count = setup.size((16, 500, 64), (2, 40, 4))
    with setup.load() as model:
        prompt, reference = words(model, length), words(model, count, 60)
    spent, write = [], LocalGenerator.write

    def timed(self, orders):
        outputs = []
        spent.append(seconds(lambda: outputs.extend(write(self, orders))))
        return outputs

    with tempfile.TemporaryDirectory() as out, mock.patch.object(LocalGenerator, "write", timed):
        sizes = {
            "trials": trials,
            "max_tokens": count,
            "context": setup.context,
            "threads": setup.threads,
            "check_seeds": 2,
        }
        asked = {"metric": "chrf", "only": _FIVE, "ignore_eos": True, "min_diversity": 0, "progress": False, **sizes}
        results = []
        whole = seconds(
            lambda: results.append(tune([{"prompt": prompt, "reference": reference}], out, model=setup.path, **asked))
        )
    ours = sum(spent[:-2])  # the last two are the final check
    with peers.llama(setup, flash_attn=True) as llama:

        def loop(*, cached):
            for trial in results[0].trials:
                if not cached:
                    llama.reset()
                peers.complete(
                    llama,
                    prompt,
                    count,
                    **{name.replace("temperature", "temp"): value for name, value in trial.params.items()},
                )

        cached, cold = seconds(lambda: loop(cached=True)), seconds(lambda: loop(cached=False))
    yield sooner(f"generating {trials} trials, {length}-token prompt", ours, "`Llama`, prompt cached", cached, 4)
    yield sooner("the same", ours, "`Llama`, prompt evaluated each time", cold, 10)
    yield row("a whole run of the tuner, with the final check and the report", duration(whole), "", "")


ALL = [generation]
