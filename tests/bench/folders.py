"""Write random weights in a published model's shape, with SmolLM2's tokenizer, and print where."""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.support.models import SMOLLM2
from tests.support.shapes import SHAPES
from tests.support.tools import ROOT

NAMES = ("dense", "experts", "hybrid")


def model_id(name):
    """Any other name is left as it is."""
    if name not in NAMES:
        return name
    folder = ROOT / ".tools/shapes" / name
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**SHAPES[name], bos_token_id=1, eos_token_id=2)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        for file in ("tokenizer_config.json", "tokenizer.json"):
            shutil.copyfile(hf_hub_download(SMOLLM2, file), Path(folder, file))
    return str(folder)


if __name__ == "__main__":
    print(*map(model_id, sys.argv[1:]), sep="\n")
