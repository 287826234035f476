"""``check_env``: try an env out, and report what this package makes of it."""

from sb3_shapefix.check.report import check_env

__all__ = ["check_env"]
