"""The TPU compiler's own estimate of a program's cycles, read from compiled HLO."""

import re

_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')
_LOOP = re.compile(r" while\(.*condition=(%[\w.-]+), body=(%[\w.-]+)")
_BOUND = re.compile(r"= [su]32\[\]\S* constant\((\d+)\)")
_COUNTS_UP = re.compile(r"ROOT .* compare\(.*direction=LT")
# The compiler gives these no estimate, or one that is far too low.
_UNESTIMATED = re.compile(r' (conditional|call|sort)\(|custom_call_target="(TopK|tpu_custom_call)')


def estimated_cycles(hlo: str) -> int | None:
    """A loop's body counts as often as its condition's constant says. None if a part is unknown."""
    found = _COMPUTATION.findall(hlo)
    texts = {name: text for _, name, text in found}

    def total(name: str) -> int | None:
        if _UNESTIMATED.search(texts[name]):
            return None
        cycles = sum(map(int, _CYCLES.findall(texts[name])))
        for condition, body in _LOOP.findall(texts[name]):
            bounds, each = _BOUND.findall(texts[condition]), total(body)
            if each is None or len(bounds) != 1 or not _COUNTS_UP.search(texts[condition]):
                return None
            cycles += int(bounds[0]) * each
        return cycles

    return total(next(name for is_entry, name, _ in found if is_entry))
