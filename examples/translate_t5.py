"""German to English with Flan-T5, whose adapters learn from 640 of the phrases that `translate.py` learns."""

import ding
import numpy as np
from tokenizers import Tokenizer

import jaxnet as jn

options = ding.arguments(__doc__)
NAME, TOKENS = f"google/flan-t5-{'small' if options.quick else 'base'}", 24
phrases, held = ding.read(options.file)
held, taught = (32, 256) if options.quick else (held, 640)
german, english = zip(*phrases[: held + taught], strict=True)

tokenizer = Tokenizer.from_pretrained(NAME)
tokenizer.enable_truncation(TOKENS)
tokenizer.enable_padding()  # with id 0, which also starts the decoder
source, target = (
    np.array([encoded.ids for encoded in tokenizer.encode_batch(texts)])
    for texts in ([f"translate German to English: {phrase}" for phrase in german], english)
)


def translated(model):
    ids = jn.generate(model, source[:held], mask=source[:held] > 0, max_new_tokens=TOKENS)
    return tokenizer.decode_batch(ids.tolist())


original, y = jn.pretrained(NAME), target[held:]
x = {"source": source[held:], "previous": np.pad(y, [(0, 0), (1, 0)])[:, :-1]}
mask = {"source": x["source"] > 0, "previous": y > 0}  # the start id is 0 too, so pad on the right only
adapted, loss = jn.lora(original, ["*/query", "*/value", "*/output"]), jn.losses.cross_entropy
model = jn.fit(adapted, x, y, mask=mask, loss=loss, trainable="*lora*", epochs=1, batch_size=8).model

after, before = translated(model), translated(original)
for row in range(5):
    print(german[row], "->", after[row], "|", english[row])
score, baseline = (
    ding.f1(map(ding.words, found), map(ding.words, english[:held])) for found in (after, before)
)
print(f"word F1 on {held} held-out pairs {score:.2f}; before fine-tuning {baseline:.2f}")
