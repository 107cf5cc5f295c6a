"""Work on checkpoints that needs no model: what the command line does."""
