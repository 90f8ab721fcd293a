"""Damage for the fuzz tests: to the bytes of a file, or to one value of a document."""

import copy

ODD_VALUES = [
    None, True, False, 0, -1, 1, 2.5, 10**30, -(10**400), 1e308, float("nan"), float("inf"), "", " ", "a", "1", "\0",
    "\ud800", "~nobody/x", "{{", "a" * 5000, [], [[]], [None], [1], ["a"], [{}], [[1, 2]], [[[1], "a"]], {}, {"a": 1},
    {"": None}, {"1": "a"}, {"type": "text"}, {"function": {}},
]  # fmt: skip
ODD_BYTES = [
    b"\0", b"\xff" * 8, b"\0" * 8, b'"', b"'", b"\\", b"\n", b"\r", b",", b";", b"\t", b"=", b"[", b"]", b"{", b"}",
    b"-", b"9" * 5000, b"[" * 3000, b"\xef\xbb\xbf", b"\\ud800", b"nan", b"inf", b"1e999", b" --",
]  # fmt: skip


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = (chance.randrange(len(data) + 1) for _ in range(2))
        odd = chance.choice(ODD_BYTES)
        start, end, new = chance.choice(
            [
                (at, at + 1, bytes([chance.randrange(256)])),
                (at, at + len(odd[:8]), odd[:8]),
                (at, at, odd),
                (at, at + chance.randint(1, 12), b""),
                (at, at, data[other : other + 30]),
                (at, len(data) if chance.random() < 0.3 else at, b""),
            ]
        )
        data[start:end] = new
    return bytes(data)


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys[:40]:
        yield value, key
        yield from _places(value[key])


def altered(document, chance):
    """With one or two values replaced or removed."""
    root = [copy.deepcopy(document)]
    for _ in range(chance.choice([1, 1, 2])):
        holder, key = chance.choice(list(_places(root)))
        if holder is not root and chance.random() < 0.15:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return root[0]
