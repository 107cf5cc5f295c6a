"""Other tools' checkpoints.

- `readers` is the table of formats, each of which is one file here. They add entries to an
  `imported` source, which accounts for what they leave. `files` and `pickles` open single files,
  and `dicts` turns the dict that one holds into entries.
- A plain dict does not say what it is. `roles` guesses from its key, and the object that it is
  loaded into decides: `weights` reads it as a model's or an average's, and `optimizers` (with
  `fairscale` and `quantized`) as an optimizer's.
- `pretrained` and `adapters` ask transformers and peft what a model's tensors are called in files,
  and `exports` keeps the configuration files that go with them.
"""
