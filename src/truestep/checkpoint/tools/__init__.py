"""Work on checkpoints that needs no model, for the command line.

`summary` serves inspect and check, `comparison` diff, `conversion` convert, and `exporting` export.
An export has `choosing` find its weights, and `schedule_free` put them in eval mode.
"""
