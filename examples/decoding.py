"""Sentences as padded ids, and back."""

from collections import Counter

import numpy as np

PAD, START, END, UNKNOWN = range(4)


class Vocabulary:
    def __init__(self, sentences, size):
        common = Counter(word for words in sentences for word in words).most_common(size)
        self.words = ["", "<start>", "<end>", "<?>", *(word for word, _ in common)]

    def encode(self, sentences, length):
        """Each sentence between START and END, so that a row has `length + 2` ids."""
        ids, rows = {word: number for number, word in enumerate(self.words)}, []
        for words in sentences:
            rows.append([START, *(ids.get(w, UNKNOWN) for w in words), END] + [PAD] * (length - len(words)))
        return np.array(rows)

    def decode(self, row):
        """The words of the ids that follow START."""
        row = [*row, END]
        return [self.words[number] for number in row[: row.index(END)]]
