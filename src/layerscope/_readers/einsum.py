"""The matrix products inside an Einsum."""

from collections.abc import Sequence
from math import prod

from layerscope._records import Shape


def einsum_products(equation: str, shapes: Sequence[Shape]) -> list[tuple[int, int]]:
    """(results, contracted length) for each product, taking the operands from left to right.

    An index that only one side has is summed beforehand, and a pair that contracts nothing is
    an element-wise product: neither has MACs.
    """
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_sizes(term, shape) for term, shape in zip(left.split(","), shapes, strict=True)]
    kept = set(right) if arrow else {letter for letter in left if left.count(letter) == 1}
    if not arrow or "..." in right:
        kept.update(index for term in terms for index in term if not index.isalpha())
    products, done = [], terms[0]
    for position, term in enumerate(terms[1:], 2):
        needed = kept.union(*terms[position:])
        both = {index: max(done.get(index, 0), term.get(index, 0)) for index in done | term}
        contracted = [i for i in done if i not in needed and term.get(i) == done[i]]
        done = {index: size for index, size in both.items() if index in needed}
        if contracted:
            products.append((prod(done.values()), prod(both[index] for index in contracted)))
    return products


def _sizes(term: str, shape: Shape) -> dict[str, int]:
    """The dimensions under an ellipsis are numbered from the right, as they broadcast."""
    before, _, after = term.partition("...")
    hidden = [str(number) for number in range(len(shape) - len(before) - len(after), 0, -1)]
    return dict(zip([*before, *hidden, *after], shape, strict=True))
