"""Terminals for JSON numbers, with their bounds and `multipleOf`.

No grammar can compare every spelling with a bound, since in 1000e-3 it would have to count. So a
number with such keywords is either plain, or has one digit before its point and then an exponent,
which is how every library prints one. An integer is only digits, since a client with types cannot
read 1.0 or 1e3 as one.
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from baton.router.grammar.schema.normal import is_integer
from baton.router.grammar.schema.rules import Rules
from baton.router.grammar.schema.shapes import Shape

_INTEGER = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_EXPONENT = "[eE][+-]?[0-9]+"
_MANTISSA = f"[1-9]{_FRACTION}"
_ZERO = rf"0(\.0+)?({_EXPONENT})?"
_SHORT_EXPONENT = r"[eE](\+?[0-9]{1,3}|-([0-2]?[0-9]{1,2}|3[01][0-9]|32[0-3]))"
"""Below 1e-323 a client would read 0, which a bound may forbid. Only 5e-324 is still a double."""
_UNSIGNED = rf"{_INTEGER}{_FRACTION}|[1-9](\.[0-9]{{1,16}})?{_SHORT_EXPONENT}|5e-324|{_ZERO}"
"""A mantissa and an exponent have no more digits than a double's.

Below a maximum of 1, a model may write 5.5, since e-1 could follow. If it never meant to add that,
it writes digits for as long as it may.
"""
_MAX_DIGITS = 40
"""A bound or a step with more digits than this is left to the validator."""


class _Bound(NamedTuple):
    value: Decimal
    exclusive: bool

    def negated(self) -> "_Bound":
        return _Bound(self.value.copy_negate(), self.exclusive)


class Numbers:
    """The numbers that have one shape."""

    def __init__(self, shape: Shape, rules: Rules) -> None:
        self._rules = rules
        self._shape = shape
        self._integral = "fraction" not in shape.kinds
        lows = [_Bound(value, False) for value in shape.given("minimum")]
        lows += [_Bound(value, True) for value in shape.given("exclusiveMinimum")]
        highs = [_Bound(value, False) for value in shape.given("maximum")]
        highs += [_Bound(value, True) for value in shape.given("exclusiveMaximum")]
        self._low = max(lows, default=None)
        self._high = min(highs, key=lambda high: (high.value, not high.exclusive), default=None)
        self._step: Fraction | None = None
        for given in map(Fraction, shape.given("multipleOf")):
            step = _common_multiple(given, self._step or given)
            if max(step.numerator, step.denominator) < 10**_MAX_DIGITS:
                self._step = step
            else:
                rules.relaxed = True
        if self._step and self._integral:
            self._step = _common_multiple(self._step, Fraction(1))

    def symbols(self) -> list[str]:
        """Return symbols that together match these numbers."""
        if self._is_empty():
            return []
        if self._shape.values is not None:
            return self._listed([v for v in self._shape.values.values() if isinstance(v, Decimal)])
        self._rules.relaxed |= "integer" not in self._shape.kinds
        if self._step:
            return self._multiples(self._step)
        if self._integral or self._low or self._high:
            return [self._bounded()]
        return [self._rules.terminal(f"/-?{_INTEGER}{_FRACTION}({_EXPONENT})?/")]

    def _allows(self, value: Decimal | Fraction) -> bool:
        low, high = self._low, self._high
        if low and (value < low.value or (low.exclusive and value == low.value)):
            return False
        if high and (value > high.value or (high.exclusive and value == high.value)):
            return False
        return not self._step or Fraction(value) % self._step == 0

    def _is_empty(self) -> bool:
        if not (self._low and self._high):
            return False
        low, high = Fraction(self._low.value), Fraction(self._high.value)
        step = self._step or Fraction(self._integral)
        if not step:
            return not self._allows((low + high) / 2)
        first = math.ceil(low / step) * step
        return not (self._allows(first) or self._allows(first + step))

    def _listed(self, values: list[Decimal]) -> list[str]:
        # The 1 of an enum with no type is most likely read as an integer.
        integral = self._integral or not self._shape.given("type")
        options = []
        for value in filter(self._allows, values):
            if integral and is_integer(value):
                options.append(str(int(value)))
            else:
                sign = "-" if value < 0 else "" if value else "-?"
                options.append(f"{sign}({_equal_to(value.copy_abs())})")
        if not options:
            return []
        return [self._rules.terminal(f"/{'|'.join(options)}/ & /-?({_UNSIGNED})/")]

    def _bounded(self, only: Sequence[str] = ()) -> str:
        """Match the numbers within the bounds. `only` has patterns for what follows the sign."""
        low, high = self._low, self._high
        syntax = f"/{_INTEGER if self._integral else _UNSIGNED}/"
        unsigned = self._rules.terminal(f"{syntax} & /{'|'.join(only)}/" if only else syntax)
        positive = self._between(unsigned, low, high)
        negative = self._between(unsigned, high and high.negated(), low and low.negated())
        options = [positive] if positive else []
        # A client that expects an unsigned integer cannot read -0.
        if negative and not (self._integral and low and low.value >= 0):
            options.append(f'"-" {negative}')
        return self._rules.terminal(" | ".join(options))

    def _between(self, unsigned: str, low: _Bound | None, high: _Bound | None) -> str | None:
        if high and (high.value < 0 or (high.value == 0 and high.exclusive)):
            return None
        demands = [unsigned]
        binds = low and (low.value > 0 or (low.value == 0 and low.exclusive))
        if low and binds and self._is_short(low.value):
            demands.append(self._above(low.value, or_equal=not low.exclusive))
        if high and self._is_short(high.value):
            demands.append(f"~{self._above(high.value, or_equal=high.exclusive)}")
        return self._rules.terminal(" & ".join(demands))

    def _is_short(self, value: Decimal) -> bool:
        short = len(_digits(value)) <= _MAX_DIGITS
        self._rules.relaxed |= not short
        return short

    def _above(self, bound: Decimal, or_equal: bool) -> str:
        """Match an unsigned number above `bound`: by order of magnitude, or else by digits."""
        if not bound:
            return self._rules.terminal("/[0.]*[1-9][0-9.eE+-]*/")
        order = bound.adjusted()
        if order >= 0:
            same = f"[1-9][0-9]{{{order}}}{_FRACTION}"
            higher = f"[1-9][0-9]{{{order + 1},}}{_FRACTION}"
        else:
            same = rf"0\.0{{{-order - 1}}}[1-9][0-9]*"
            higher = f"[1-9][0-9]*{_FRACTION}"
            if order < -1:
                higher += rf"|0\.0{{0,{-order - 2}}}[1-9][0-9]*"
        if not self._integral:
            same += f"|{_MANTISSA}{_exponent_of(order)}"
            higher += f"|{_MANTISSA}{_exponent_from(order + 1)}"
        digits = _digits(bound)
        point = "" if self._integral else r"\.?"
        later = point.join(digits) + ("" if or_equal else "[0.]*[1-9]")
        options = [
            point.join([*digits[:index], f"[{int(digit) + 1}-9]"])
            for index, digit in enumerate(digits)
            if digit != "9"
        ]
        by_digits = f"[0.]*({'|'.join([*options, later])})[0-9.eE+-]*"
        return self._rules.terminal(f"/{higher}/ | /{same}/ & /{by_digits}/")

    def _multiples(self, step: Fraction) -> list[str]:
        self._rules.spend(100)
        factor, power = _decompose(step)
        with_exponent = [] if self._integral else self._multiples_with_exponent(factor, power)
        if 1000 % factor == 0:
            plain = _multiples_by_ending(factor, power)
        elif native := self._native_multiples(step):
            if self._integral:
                return [native]
            # llguidance's matcher takes no trailing zeros, so the small multiples are listed too.
            small = [_plain(Decimal(n * factor).scaleb(power)) for n in range(100)]
            return [native, self._bounded(small + with_exponent)]
        else:
            self._rules.relaxed = True
            plain = _multiples_by_ending(1, power)
        return [self._bounded([plain, *with_exponent])]

    def _multiples_with_exponent(self, factor: int, power: int) -> list[str]:
        """Match multiples of `factor` * 10 ** `power` that have an exponent.

        A mantissa has up to three digits, or as many as a plain multiple could. If it had more, a
        model that wanted 3.14159 for a price would be allowed it, and then be made to add e3.
        """
        # A factor of 1 divides every mantissa, so only the number of places matters.
        mantissas = _short_mantissas(factor, power) if factor != 1 else defaultdict(list)
        for places in range(0 if factor == 1 else 3, min(max(3, -power), 17)):
            self._rules.relaxed |= factor != 1
            fraction = f"[0-9]{{1,{places}}}" if places else "0"
            mantissas[power + places].append(rf"[1-9](\.{fraction}0*)?")
        options = [f"({'|'.join(each)}){_exponent_from(low)}" for low, each in mantissas.items()]
        return [_ZERO, *options]

    def _native_multiples(self, step: Fraction) -> str | None:
        """Use llguidance's own matcher, since no short pattern can divide by 3 or 7."""
        scaled = float(step)
        while scaled % 1:  # It finds the step's digits in this way, which fails for some, as 0.07.
            scaled *= 10
        if scaled > 1_000_000:
            return None
        schema: dict[str, object] = {
            "type": "integer" if step.denominator == 1 else "number",
            "multipleOf": float(step),
            "x-guidance": {"whitespace_flexible": False},
        }
        for bound, keyword in ((self._low, "Minimum"), (self._high, "Maximum")):
            if bound and abs(bound.value) <= 2**53:
                name = f"exclusive{keyword}" if bound.exclusive else keyword.lower()
                schema[name] = float(bound.value)
            elif bound:
                self._rules.relaxed = True
        return self._rules.choice([f"%json {json.dumps(schema)}", '""'])


def _common_multiple(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _decompose(step: Fraction) -> tuple[int, int]:
    """Return the smallest integer and the power of ten whose product is `step`."""
    places = step.denominator.bit_length()
    digits = str(int(step * 10**places))
    factor = digits.rstrip("0")
    return int(factor), len(digits) - len(factor) - places


def _short_mantissas(factor: int, power: int) -> defaultdict[int, list[str]]:
    """Group the mantissas 1.00 to 9.99 by the lowest exponent that makes each a multiple."""
    mantissas = defaultdict(list)
    for hundredths in range(100, 1000):
        # An exponent brings only twos and fives. Any other prime must be in the mantissa.
        if 10**12 * hundredths % factor == 0:
            lowest = next(n for n in range(15) if hundredths * 10**n % (factor * 100) == 0)
            mantissas[power + lowest].append(_plain(Decimal(hundredths).scaleb(-2)))
    return mantissas


def _multiples_by_ending(factor: int, power: int) -> str:
    """Match plain multiples of `factor` * 10 ** `power`, for a factor that divides 1000."""
    width = next(n for n in range(4) if 10**n % factor == 0)
    options = []
    for ending in range(0, 10**width, factor):
        whole, _, fraction = f"{Decimal(ending).scaleb(power):f}".partition(".")
        fraction = fraction.rstrip("0")
        free = -power - width  # This many places after the point can have any digit.
        if free >= 0 and fraction:
            options.append(rf"[0-9]+\.[0-9]{{{free}}}{fraction[free:]}0*")
        elif free >= 0:
            options.append(rf"[0-9]+(\.[0-9]{{0,{free}}}0*)?")
        else:
            options.append(f"([0-9]*{whole.zfill(-free)}|{whole}){_with_zeros(fraction)}")
    return "|".join(options)


def _digits(value: Decimal) -> str:
    return "".join(map(str, value.as_tuple().digits)).strip("0")


def _with_zeros(fraction: str) -> str:
    return rf"\.{fraction}0*" if fraction else r"(\.0+)?"


def _plain(value: Decimal) -> str:
    whole, _, fraction = f"{value:f}".partition(".")
    return whole + _with_zeros(fraction.rstrip("0"))


def _equal_to(value: Decimal) -> str:
    if not value:
        return _ZERO
    digits = _digits(value)
    return f"{_plain(value)}|{digits[0]}{_with_zeros(digits[1:])}{_exponent_of(value.adjusted())}"


def _exponent_of(order: int) -> str:
    sign = "-" if order < 0 else r"\+?" if order else "[+-]?"
    return f"[eE]{sign}0*{abs(order)}"


def _exponent_from(lowest: int) -> str:
    """Match an exponent that is `lowest` or more."""
    digits = str(abs(lowest))
    options = [digits]
    for index, digit in enumerate(map(int, digits)):
        first, last = (digit + 1, 9) if lowest > 0 else (0, digit - 1)
        if first <= last:
            options.append(f"{digits[:index]}[{first}-{last}][0-9]{{{len(digits) - index - 1}}}")
    if lowest > 0:
        return rf"[eE]\+?0*({'|'.join(options)}|[1-9][0-9]{{{len(digits)},}})"
    if len(digits) > 1:
        options.append(f"[0-9]{{1,{len(digits) - 1}}}")
    return rf"[eE](\+?[0-9]+|-0*({'|'.join(options)}))"
