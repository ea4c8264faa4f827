"""Which of eleven English vowels was said? Each speaker is scored by a model that has never heard them.

The data is Deterding's (1989), as R's mlbench package has it: a speaker, nine features of the sound, a vowel.
"""

import argparse
from pathlib import Path

import rdata
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score

from jaxnet.sklearn import NetClassifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="mlbench's data folder, as in Debian's r-cran-mlbench")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()
if not (options.folder / "Vowel.rda").is_file():
    parser.error(f"there is no Vowel.rda in {options.folder}")
table = rdata.read_rda(options.folder / "Vowel.rda", default_encoding="ascii")["Vowel"].rename(columns=str)
speaker, vowel = table.pop("V1").astype(str), table.pop("Class").astype(str)
# A voice shifts all of its vowels alike, so each is measured from its speaker's average, without labels.
x = table - table.groupby(speaker).transform("mean")

models = (
    NetClassifier(epochs=20 if options.quick else None, random_state=0),
    LogisticRegression(max_iter=1000),
)
folds = GroupKFold(2 if options.quick else 5)
score, baseline = (cross_val_score(model, x, vowel, groups=speaker, cv=folds).mean() for model in models)
print(f"accuracy on held-out speakers {score:.1%}; logistic regression {baseline:.1%}")
