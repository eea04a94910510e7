"""What --prepare installs on a host: this copy of paceline, this machine's torch, and the user's requirements."""

import hashlib
import io
import zipfile
from importlib import metadata
from pathlib import Path

from paceline.launch.agent import protocol


def environment_spec(requirements: str) -> protocol.Message:
    """The arguments of an agent's `prepare`."""
    wheel_name, wheel = _build_wheel()
    pins = "".join(
        f"{name}=={distribution.version.partition('+')[0]}\n"
        for name in ("torch", "torchvision")
        for distribution in list(metadata.distributions(name=name))[:1]
    )
    files = {wheel_name: wheel, "pins.txt": pins.encode(), "requirements.txt": requirements.encode()}
    return {
        "name": hashlib.sha256(b"\0".join(files.values())).hexdigest()[:16],
        "files": {name: protocol.pack_bytes(content) for name, content in files.items()},
        "pip_arguments": [wheel_name, "--constraint", "pins.txt", "--requirement", "requirements.txt"],
    }


def _build_wheel() -> tuple[str, bytes]:
    """Pack the running package again, since it may have come from a checkout that no index knows."""
    package = Path(__file__).parents[1]
    distribution = metadata.distribution("paceline")
    stem = f"paceline-{distribution.version}"
    contents = {
        str(path.relative_to(package.parent)): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    for name in "METADATA", "WHEEL", "entry_points.txt":
        contents[f"{stem}.dist-info/{name}"] = (distribution.read_text(name) or "").encode()
    record = f"{stem}.dist-info/RECORD"
    contents[record] = "".join(f"{name},,\n" for name in [*contents, record]).encode()
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in contents.items():
            # No date, so that the hash is reproducible.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", wheel.getvalue()
