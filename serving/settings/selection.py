"""Which layers and heads a value of `--layers` or `--heads` stands for."""

from pipelines.errors import UserError


def choose(word: str, selection: str | tuple[int, ...], usable: list[int], count: int) -> tuple:
    """`word` is "layer" or "head". The model has `count` of them, and `usable` can be watched."""
    m = len(usable)
    if isinstance(selection, str):
        mid = 7 * m // 10 if m == count else 2 * m // 3  # the layer that SGLang calls mid
        places = {"auto": {m // 4, m // 2, 3 * m // 4, m - 1}, "last": {m - 1}}
        places |= {"mid": {mid}, "mid_full": {mid}}
        return tuple(usable[place] for place in sorted(places.get(selection, range(m))))
    for number in selection:
        if not -count <= number < count:
            raise UserError(
                f"the model has no {word} {number}: give --{word}s from 0 to {count - 1}"
            )
        if number % count not in usable:
            raise UserError(
                f"{word} {number} has no attention with keys of its own to watch: "
                f"give --{word}s from {','.join(map(str, usable))}"
            )
    return tuple(sorted({number % count for number in selection}))
