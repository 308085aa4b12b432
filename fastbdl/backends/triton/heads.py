"""What becomes of a tile of rows once it has been through the last layer.

With y the outputs, after their log-softmax if there is one, a head is one of:

    head              target                          result
    "outputs"         (rows, classes), receives y
    "errors"          (rows,) labels                  the wrong rows are added to it
    "squared error"   (rows, classes)                 receives share * sum (y - target)^2
    "cross-entropy"   (rows,) labels                  receives -share * sum y[label]
    "given"           (rows, classes), the gradient in y

The last three also multiply the last layer's slopes by the gradient in its outputs.
"""

import triton
import triton.language as tl

_CLASSES = tl.constexpr(16)  # at a time
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _load(rows, start, classes, other):
    c = start + tl.arange(0, _CLASSES)[None, :]
    return tl.load(rows + c, c < classes, other)


@triton.jit
def _normaliser(outputs, classes):
    """Each row's greatest output, and the log of its sum of exponentials about that."""
    top = tl.full(outputs.shape, -_INFINITY, tl.float32)
    for start in range(0, classes, _CLASSES):
        top = tl.maximum(top, tl.max(_load(outputs, start, classes, -_INFINITY), 1, keep_dims=True))
    total = tl.full(outputs.shape, 0.0, tl.float32)
    for start in range(0, classes, _CLASSES):
        z = _load(outputs, start, classes, -_INFINITY)
        total += tl.sum(tl.exp(z - top), 1, keep_dims=True)
    return top, tl.log(total)


@triton.jit
def _mistakes(outputs, labels, classes):
    """`reference.errors.mistakes`."""
    own = tl.load(outputs + tl.minimum(labels, classes - 1))
    beaten = tl.full(outputs.shape, 0, tl.int32)
    for start in range(0, classes, _CLASSES):
        z = _load(outputs, start, classes, _INFINITY)
        beaten += tl.sum((own > z).to(tl.int32), 1, keep_dims=True)
    margin = tl.where(labels == 0, -own, own)
    alone = ~((margin > 0) & (margin < _INFINITY))
    return tl.where(classes == 1, alone, (beaten < classes - 1) | (own == _INFINITY))


@triton.jit
def _terms(y, target, start, classes, share, HEAD: tl.constexpr):
    """The loss in each of these outputs, and the gradient in them."""
    c = start + tl.arange(0, _CLASSES)[None, :]
    if HEAD == "cross-entropy":
        labels = tl.load(target)
        loss = tl.where((labels < 0) | (labels >= classes), float("nan"), 0.0)
        loss, grad = tl.where(c == labels, -y, loss), tl.where(c == labels, -share, 0.0)
    elif HEAD == "squared error":
        error = y - _load(target, start, classes, 0.0)
        loss, grad = error * error, error * (2 * share)
    else:
        loss, grad = y, _load(target, start, classes, 0.0)
    return tl.where(c < classes, loss, 0.0), tl.where(c < classes, grad, 0.0)


@triton.jit
def finish(
    values, deltas, where, live, target, result, classes, share,
    HEAD: tl.constexpr, LOG_SOFTMAX: tl.constexpr,
):  # fmt: skip
    """Apply a head. `where` and `target` lead to the starts of (ROWS, 1) rows, `live` or not."""
    outputs, top, level = values + where, 0.0, 0.0
    if LOG_SOFTMAX:
        top, level = _normaliser(outputs, classes)
    if HEAD == "errors":
        wrong = _mistakes(outputs, tl.load(target), classes) & live
        tl.atomic_add(result, tl.sum(wrong.to(tl.int32)).to(tl.int64), sem="relaxed")
    else:
        total = tl.full(outputs.shape, 0.0, tl.float32)
        pull = total
        if LOG_SOFTMAX and HEAD != "outputs":
            for start in range(0, classes, _CLASSES):
                y = _load(outputs, start, classes, 0.0) - top - level
                _, grad = _terms(y, target, start, classes, share, HEAD)
                pull += tl.sum(grad, 1, keep_dims=True)
        for start in range(0, classes, _CLASSES):
            c = start + tl.arange(0, _CLASSES)[None, :]
            y, inside = _load(outputs, start, classes, 0.0) - top - level, live & (c < classes)
            if HEAD == "outputs":
                tl.store(target + c, y, inside)
            else:
                loss, grad = _terms(y, target, start, classes, share, HEAD)
                total += tl.sum(loss, 1, keep_dims=True)
                if LOG_SOFTMAX:
                    grad -= tl.exp(y) * pull
                slopes = deltas + where + c
                tl.store(slopes, grad * tl.load(slopes, inside, 0.0), inside)
        if result is not None:
            tl.store(result, share * tl.sum(tl.where(live, total, 0.0)))
