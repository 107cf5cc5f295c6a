"""Work on checkpoints that needs no model, for the command line.

`summary` serves inspect and check, `comparison` diff, `conversion` convert, and `exporting` export.
"""
