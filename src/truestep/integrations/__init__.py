"""Callbacks and plug-ins for training frameworks.

`transformers`, `lightning` and `timm` each import their own framework, so `import truestep` does
not import them. `options` and `extras` have what they share.
"""
