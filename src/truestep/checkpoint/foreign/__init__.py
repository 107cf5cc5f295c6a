"""Other tools' checkpoints. A file becomes plain dicts, and the target decides how to read one."""
