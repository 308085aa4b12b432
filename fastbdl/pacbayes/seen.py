"""Remembers the rows that a prior was learnt on, and keeps them out of a certificate."""

import hashlib
from collections import Counter

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from fastbdl.models.classifier import Classifier
from fastbdl.models.data import Rows
from fastbdl.models.tracing import tensors_in


def hash_rows(classifier: Classifier, rows: Rows) -> Tensor:
    """(n,) int64: a hash of each row as the model receives it, whatever its shape or dtype was."""
    digests: list[bytes] = []
    # A custom collate function may pad a row to fit the others in its batch.
    for x, y in rows.batches(1024 if rows.collate is default_collate else 1):
        columns = [
            # Adding zero turns -0.0 into 0.0.
            (column + 0.0 if column.is_floating_point() else column.long()).reshape(len(column), -1)
            for column in map(Tensor.cpu, (*tensors_in(classifier.cast(x)), classifier.labels(y)))
        ]
        table = np.hstack([column.contiguous().numpy().view(np.uint8) for column in columns])
        digests += (hashlib.sha256(row.data).digest()[:8] for row in table)
    return torch.from_numpy(np.frombuffer(b"".join(digests), "<i8").astype(np.int64))


def unseen_rows(classifier: Classifier, seen: Tensor, fresh: bool) -> Rows:
    """The classifier's rows less the `seen` ones, as a multiset. With `fresh`, all of them."""
    if not isinstance(fresh, bool):
        raise TypeError(f"fresh must be True or False, got {fresh!r}")
    rows, m = classifier.rows, len(seen)
    if not m:
        return rows
    left = Counter(seen.tolist())
    equal_pairs = sum(count * (count - 1) // 2 for count in left.values())
    singles = [digest for digest, count in left.items() if count == 1]
    kept = []
    for index, digest in enumerate(hash_rows(classifier, rows).tolist()):
        if left[digest]:
            left[digest] -= 1
        else:
            kept.append(index)
    found = len(rows) - len(kept)
    if fresh:
        # Fresh discrete data repeats the prior's rows by chance, about 2 n / m times for each equal
        # pair among those. Such rows must stay: dropping them would bias the sample.
        chance = 10 * (equal_pairs + 1) * max(1, len(rows) / m)
        # And where most of the prior's rows came once, fresh data does not repeat nearly all those.
        repeated = sum(not left[digest] for digest in singles)
        if found > chance or (len(singles) > m / 2 and repeated > 0.9 * len(singles)):
            raise ValueError(
                f"data was declared fresh, but {found} of its rows are ones that the prior saw"
            )
        return rows
    if found < m:
        raise ValueError(
            f"data must hold all {m} rows that the prior was learnt on, so that they can be left "
            f"out, but only {found} were found. Give the same data, with no rescaling or random "
            "transform. If the prior saw none of these rows in any form, say fresh=True"
        )
    if not kept:
        raise ValueError(f"data must have rows that the prior did not see, but it saw all {m}")
    return rows.subset(torch.tensor(kept, device="cpu"))
