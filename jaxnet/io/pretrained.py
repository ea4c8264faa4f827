"""Networks with published weights."""

import re

import jax
import jax.numpy as jnp

from jaxnet.blocks.resnet import resnet
from jaxnet.core import walk
from jaxnet.core.extras import require_extra
from jaxnet.io.archive import FilePath
from jaxnet.io.pytorch import load_pytorch
from jaxnet.layers.convolution import Conv
from jaxnet.layers.normalization import BatchNorm
from jaxnet.runtime.model import Model

_PUBLISHED = {18: "timm/resnet18.a1_in1k", 50: "timm/resnet50.a1_in1k"}


def pretrained_resnet(depth: int, path: FilePath | None = None) -> Model:
    """`blocks.resnet(depth)` with ImageNet weights: timm's for depth 18 or 50, from Hugging Face.

    It takes RGB images of shape (rows, 224, 224, 3), scaled to 0..1, less the mean (0.485, 0.456, 0.406)
    and divided by (0.229, 0.224, 0.225), and gives 1,000 logits. Other image sizes work too.

    Args:
        path: a local safetensors file to read instead, of any depth, with timm's or torchvision's names.
    """
    net = resnet(depth)
    names = {node: _module(node) for node, layer in walk.layers(net) if isinstance(layer, Conv | BatchNorm)}
    image = jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)
    return load_pytorch(net, _download(depth) if path is None else path, image, names=names)


def _module(node: str) -> str:
    """PyTorch's name for a node: `layer2.0.bn1` for `stage_2/block_0/batchnorm_0`."""
    *numbers, index = map(int, re.findall(r"\d+", node))
    kind = "conv" if "conv" in node else "bn"
    own = f"downsample.{int(kind == 'bn')}" if "shortcut" in node else f"{kind}{index + 1}"
    return f"layer{numbers[0]}.{numbers[1]}.{own}" if numbers else own


def _download(depth: int) -> str:
    if depth not in _PUBLISHED:
        raise ValueError(
            f"pretrained_resnet: depth {depth} needs path=; only {list(_PUBLISHED)} are downloaded"
        )
    require_extra("hub", "pretrained_resnet without path=", "huggingface_hub")
    from huggingface_hub import hf_hub_download

    return hf_hub_download(_PUBLISHED[depth], "model.safetensors")
