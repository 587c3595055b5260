"""Varied pydantic types, each with JSON values that it accepts."""

import datetime as dt
import enum
import ipaddress
import re
import sys
import uuid
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypeVar

import pydantic
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"
    BLUE = "blue/ish"


class Level(enum.IntEnum):
    LOW = -1
    HIGH = 10


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool = True


class Circle(BaseModel):
    shape: Literal["circle"]
    radius: float = Field(gt=0)


class Box(BaseModel):
    shape: Literal["square", "oblong"]
    sides: tuple[int, int]


class Tree(BaseModel):
    label: str
    children: list["Tree"] = Field([], max_length=2, description="A $ref with a sibling")


class Leaf(BaseModel):
    op: Literal["leaf"]


class Negation(BaseModel):
    op: Literal["not"]
    of: Annotated["Leaf | Negation", Field(discriminator="op")]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    size: int = Field(alias="größe/cm")
    note: str | None = None


class Keywords(BaseModel):
    """Its fields are named as keywords are."""

    type: str
    properties: list[str] = []
    ref: int = Field(0, alias="$ref")
    unique: bool = Field(False, alias="uniqueItems")


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: int | None


class Point(NamedTuple):
    x: float
    y: float = 0.0


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


@dataclass
class Span:
    start: dt.date
    colour: Colour = Colour.RED


def _where(kind, **keywords):
    return Annotated[kind, Field(**keywords)]


_ID = "3f2b8c1e-9d4a-4b7e-a1c3-5e6f7a8b9c0d"
_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
"""Some releases of pydantic put this in a Decimal's schema."""

TYPES = {
    "text": (str, ["", "Zürich 😀 a/b", 'a"\\\n\x7f']),
    "short text": (_where(str, min_length=2, max_length=3), ["😀😀😀", "ab"]),
    "pattern": (_where(str, pattern=r"^[A-Z]{2}-\d{3}/\w+$"), ["AB-123/x_1"]),
    "letters": (_where(str, pattern=r"^\p{L}+$", max_length=8), ["Zürich", "𝒜名"]),
    "any case": (_where(str, pattern=r"(?i)^(?P<unit>kg|µg)$"), ["KG", "µG"]),
    "password": (_where(str, pattern=re.compile(r"^(?=.*[A-Z])(?=.*[0-9])(?!.* ).{8,}$")), ["hunter2Hunter"]),
    "look-behind": (_where(str, pattern=re.compile(r"^[a-c-]+(?<!-)$")), ["a-b"]),
    "int64": (_where(int, ge=-(2**63), le=2**63 - 1), [-(2**63), 2**63 - 1, 0]),
    "uint64": (_where(int, ge=0, lt=2**64), [2**64 - 1]),
    "strict int": (pydantic.StrictInt, [-7]),
    "sevens": (_where(int, multiple_of=7, gt=-50, le=700), [-49, 700]),
    "double": (_where(float, ge=-sys.float_info.max, le=sys.float_info.max), [sys.float_info.max, 5e-324, -0.5]),
    "probability": (_where(float, ge=0, le=1), [1e-05, 0.25, 1.0, 0]),
    "negative": (pydantic.NegativeFloat, [-0.5, -1e22]),
    "quarters": (_where(float, multiple_of=0.25, ge=-10, le=1000), [-0.75, 10.0, 2.5]),
    "decimal": (Decimal, ["1.50", 1.5]),
    "decimal with a pattern": (_where(Decimal, json_schema_extra={"pattern": _DECIMAL}), ["-.5", 1e-07]),
    "date": (dt.date, ["2024-02-29", "2000-02-29", "2023-12-31"]),
    "datetime": (pydantic.AwareDatetime, ["2024-02-29T23:59:59.5+05:30"]),
    "time": (dt.time, ["08:30:00Z"]),
    "duration": (dt.timedelta, ["P1Y35DT1H1.5S", "P2W"]),
    "uuid": (uuid.UUID, [_ID]),
    "uuid4": (pydantic.UUID4, [_ID]),
    "path": (Path, ["/tmp/a b"]),
    "bytes": (bytes, ["abc"]),
    "secret": (pydantic.SecretStr, ["hunter2"]),
    "url": (pydantic.AnyUrl, ["https://user@[::1]:80/a%20b?c=d#e", "mailto:a@example.com"]),
    "ipv4": (ipaddress.IPv4Address, ["192.0.2.255"]),
    "ipv6": (ipaddress.IPv6Address, ["::", "2001:db8::1", "::ffff:192.0.2.1"]),
    "enum": (Colour, ["grün", "blue/ish"]),
    "int enum": (Level, [-1, 10]),
    "literals": (Literal["a", 1, 2.5, True, None], ["a", 1, 2.5, True, None]),
    "union": (int | list[str] | None, [1, ["a"], None]),
    "set": (set[_where(int, ge=0, le=20)], [[], [3, 1, 2]]),
    "set of enums": (_where(frozenset[Colour], min_length=2), [["grün", "red"]]),
    "tuple": (tuple[int, str, bool], [[1, "a", False]]),
    "empty tuple": (tuple[()], [[]]),
    "named tuple": (Point, [[1.5], [1, 2e-09]]),
    "deque": (_where(deque[list[int]], min_length=1, max_length=3), [[[], [1]]]),
    "dict": (_where(dict[str, float], min_length=1, max_length=2), [{"é": 1e100}]),
    "dict by enum": (dict[Colour, int], [{"grün": 1, "red": 2}]),
    "dict by short text": (dict[_where(str, max_length=2), bool], [{"ab": True}]),
    "anything": (dict[str, Any], [{"a": [1, {"b": None}]}]),
    "tagged": (_where(Circle | Box, discriminator="shape"), [{"shape": "oblong", "sides": [1, 2]}]),
    "tags with defaults": (_where(Cat | Dog, discriminator="kind"), [{"kind": "cat", "lives": 9}, {"kind": "dog"}]),
    "untagged": (Cat | Circle, [{"lives": 1}, {"shape": "circle", "radius": 1e-05}]),
    "tree": (Tree, [{"label": "a", "children": [{"label": "b", "children": [{"label": "c"}]}]}]),
    "recursive union": (Negation, [{"op": "not", "of": {"op": "not", "of": {"op": "leaf"}}}]),
    "closed": (Closed, [{"größe/cm": 1, "note": None}]),
    "keywords": (Keywords, [{"type": "a", "$ref": 1, "uniqueItems": True}]),
    "generic": (Page[Dog], [{"items": [{}, {"good": False}], "next": None}]),
    "typed dict": (Movie, [{"title": "M"}, {"title": "M", "year": 1931}]),
    "dataclass": (Span, [{"start": "1999-12-31", "colour": "red"}]),
}
