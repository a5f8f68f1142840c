"""Says what to install when a command needs more than the base install."""

from importlib.util import find_spec

from fedkeel.cli.manifest import refuse


def require_packages(purpose: str, extra: str, *packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        refuse(f"{purpose} needs fedkeel's {extra} extra; run: pip install {' '.join(missing)}")
