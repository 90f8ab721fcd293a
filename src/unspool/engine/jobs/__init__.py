"""The kinds of work that the engine runs: sampling, beam search, scoring and idle prefill."""
