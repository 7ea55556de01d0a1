"""The pipelines. `base.py` says what one is, and each folder beside it holds one."""
