"""The format on disk, as docs/format.md specifies it. It knows values and tensors, not models.

- In memory: a `source` has entries, whose state is `nested` containers of `stored` tensors,
  which are read on demand. `regions` and `pieces` are the parts that ranks hold.
- On disk: a `folder` has a `manifest`, with the entries as JSON (`values`), and `datafile`s.
  The folder's other files belong to `saves` that are under way or were killed, and `removal`
  deletes checkpoints and such remains.
- `writer` and `reader` go from the one to the other, the reader through verified `blocks`.
- A folder is one of the `places`: local, or `remote` behind a URL.
- `memory`, `disk`, `transfers` and `threads` are the low-level work.
"""
