"""Beside transformers, learned positions, and conversion."""

import os
import subprocess
import sys
import tempfile

import torch
import transformers

import unspool
from benchmarks.common import STORIES, alternately, faster, row, seconds, sooner
from benchmarks.streams import together
from unspool.hub import names, resolve

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


def beside_generate(setup):
    torch.set_num_threads(setup.threads)
    folder, count = resolve.folder_for(names.parse(names.DEFAULT_MODEL)), setup.size(32, 2)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")

    def generate(prompts, **options):
        batch = tokenizer(prompts, return_tensors="pt", padding=True)
        return seconds(lambda: reference.generate(**batch, min_new_tokens=count, max_new_tokens=count, **options))

    with unspool.load(reference, tokenizer=tokenizer, threads=setup.threads, context=setup.context) as model:
        for streams in (1, 8):

            def prompts(round, streams=streams):
                return [f"{round}{streams}{number}. {story}" for number, story in enumerate(STORIES[:streams])]

            rates = alternately(
                setup.size(3, 1),
                ours=lambda n: streams * count / together(model, prompts(n), count),
                theirs=lambda n: streams * count / generate(prompts(n), do_sample=True, top_k=40),
            )
            yield faster(
                f"the transformers backend, {streams} at once", rates["ours"], "`generate`", rates["theirs"], 1
            )
    with setup.load() as model:
        times = alternately(
            setup.size(2, 1),
            ours=lambda n: together(model, [STORIES[n]], count, beams=4),
            theirs=lambda n: generate([STORIES[n]], num_beams=4),
        )
    yield sooner("4 beams", times["ours"], "transformers, 32 bits", times["theirs"], 3)


def learned_positions(setup):
    context = setup.size(1024, 64)
    with unspool.load("distilbert/distilgpt2", threads=setup.threads, context=context, draft=False) as model:
        # Once it slides, the window is always between half full and full, so that is the fair yardstick.
        prompt = [100 + token for token in range(context // 2)]
        model.generate(prompt, max_tokens=1).wait()
        still, sliding = (count / together(model, [prompt], count) for count in (context // 2 - 1, context * 3 // 2))
    yield faster("distilgpt2, a long stream that slides", sliding, "within its window", still, 0.6)


def conversion(setup):
    def peak(code):
        report = "; print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, "-c", f"from unspool.hub import convert, names, resolve; {code}{report}"]
            return (
                int(
                    subprocess.run(
                        command, capture_output=True, check=True, env={**os.environ, "UNSPOOL_HOME": home}
                    ).stdout
                )
                / 1024
            )

    if sys.platform == "linux":
        folder = resolve.folder_for(names.parse(names.DEFAULT_MODEL))
        extra = peak(f"resolve.gguf_for(names.parse({str(folder)!r}))") - peak("pass")
        whole, largest = (folder / "model.safetensors").stat().st_size / 2**20, 49152 * 576 * 2 / 2**20
        beside = f"largest tensor: {largest:.0f} MiB; all: {whole:.0f} MiB"
        yield row(
            "conversion's peak memory, over its imports",
            f"{extra:.0f} MiB",
            beside,
            f"{extra / largest:.1f} of it",
            "near 1",
            extra < 2 * largest,
        )


ALL = [beside_generate, learned_positions, conversion]
