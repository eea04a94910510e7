"""The sizes of a named model's parameters. A separate program lists them, since the launcher imports no torch."""

import json
import math
import re
import subprocess
import sys

from paceline.errors import InputError
from paceline.launch.transport import last_line
from paceline.plan.treatment import TensorShape

# A Hugging Face model is built from its configuration on the meta device, so no weights are downloaded.
_LIST_SHAPES_PROGRAM = """
import os, sys, torch, torchvision.models as models
name = sys.argv[1]
if name.lower() in models.list_models() and not os.path.isfile(f"{name}/config.json"):
    options = {"weights_backbone": None} if name.lower() not in models.list_models(models) else {}
    model = models.get_model(name.lower(), **options)
else:
    try:
        import transformers
    except ImportError:
        sys.exit("torchvision has no such model, and one from Hugging Face needs `pip install transformers`")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        sys.exit(f"torchvision has no such model, and transformers says: {str(error).strip().splitlines()[0]}")
    with_head = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        model = with_head(config) if with_head else transformers.AutoModel.from_config(config)
print([list(parameter.shape) for parameter in model.parameters()])
"""


def read_model(model: str) -> tuple[int, list[TensorShape]]:
    """The number of a model's parameters, and their shapes if those are known.

    `model` is a count such as 25.6M, one of torchvision's names, or a Hugging Face model's name or folder.
    """
    if match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([KMB]?)", model.upper()):
        return math.ceil(float(match[1]) * {"": 1, "K": 1e3, "M": 1e6, "B": 1e9}[match[2]]), []
    result = subprocess.run([sys.executable, "-c", _LIST_SHAPES_PROGRAM, model], capture_output=True)
    if result.returncode:
        fix = "Check the name, or give a parameter count such as 25.6M."
        raise InputError(f"--model {model!r}: {last_line(result.stderr)}. {fix}")
    shapes = list(map(TensorShape, json.loads(result.stdout.splitlines()[-1])))
    return sum(shape.values for shape in shapes), shapes
