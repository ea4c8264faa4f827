"""What is in a photograph, according to a ResNet that was trained on ImageNet."""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
import pictures
from huggingface_hub import hf_hub_download

import jaxnet as jn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", nargs="+", type=Path)
parser.add_argument("--quick", action="store_true", help="use ResNet-18, not ResNet-50")
options = parser.parse_args()

model = jn.pretrained_resnet(18 if options.quick else 50)
names = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]
x = np.stack([pictures.read(path, 224) for path in options.photos]) / 255
probabilities = np.asarray(jax.nn.softmax(model((x - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))))
for path, row in zip(options.photos, probabilities, strict=True):
    print(f"{path.name}:", "; ".join(f"{names[str(i)]} {row[i]:.0%}" for i in row.argsort()[:-4:-1]))
