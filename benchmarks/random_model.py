"""Write a random-weight model of about 1B parameters with a 152k vocabulary: `python -m benchmarks.random_model FILE`.

It has the default model's tokenizer, padded, so that every benchmark runs on it with `--model FILE`.
"""

import sys
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from unspool.hub import names, resolve
from unspool.hub.convert import writer
from unspool.hub.convert.architectures import Llama
from unspool.hub.convert.checkpoint import Checkpoint
from unspool.hub.convert.vocabulary import read_vocabulary

SIZE, WIDTH, INNER, LAYERS, HEADS, KV_HEADS = 151_936, 2048, 6144, 14, 16, 4

checkpoint = Checkpoint(resolve.folder_for(names.parse(names.DEFAULT_MODEL)), "random")
checkpoint.config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
checkpoint.config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": None}
header, vocabulary = gguf.GGUFWriter(None, "llama"), read_vocabulary(checkpoint)
Llama(checkpoint).describe(header)
vocabulary.write(header, SIZE, "smollm")

kv = WIDTH // HEADS * KV_HEADS
layer = {
    "attn_norm": (WIDTH,),
    "ffn_norm": (WIDTH,),
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (kv, WIDTH),
    "attn_v": (kv, WIDTH),
}
layer |= {
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (INNER, WIDTH),
    "ffn_up": (INNER, WIDTH),
    "ffn_down": (WIDTH, INNER),
}
shapes = {"token_embd": (SIZE, WIDTH), "output_norm": (WIDTH,)}
shapes |= {f"blk.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
chance = np.random.default_rng(0)


def weights(shape):
    if len(shape) == 1:
        return np.ones(shape)
    values = (chance.random(shape, np.float32) - 0.5) * 0.07
    values[len(vocabulary.tokens) :] *= 0.1  # padding has no text, so it should not be drawn
    return values


tensors = [writer.Tensor(f"{name}.weight", shape, partial(weights, shape)) for name, shape in shapes.items()]
writer.write(header, tensors, gguf.GGMLQuantizationType.Q8_0, Path(sys.argv[1]), "Writing")
