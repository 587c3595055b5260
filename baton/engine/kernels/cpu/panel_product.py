"""Rows of bfloat16 times a panel, on the best unit that the CPU has.

Each sum is formed in float32, in the same order whatever other rows there are.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton.engine.kernels.cpu import amx, paired_dots
from baton.engine.kernels.cpu.primitives import BFLOAT16, Lowering
from baton.engine.kernels.cpu.target import HAS_BFLOAT16_DOT, HAS_MATRIX_UNIT


def _product(keeps_left: bool) -> Any:
    @intrinsic
    def product(
        _: Any,
        scratch: Any,
        rows: Any,
        left: Any,
        left_stride: Any,
        panel: Any,
        depth: Any,
        out: Any,
        out_stride: Any,
        accumulate: Any,
        ahead: Any,
    ) -> Lowering:
        """Set out[rows, SIDE] to left[rows, depth] @ panel, or with `accumulate`, add that to it.

        `ahead` is another panel's address, the first of its lines to fetch meanwhile, and how many
        per SIDE of depth.
        """

        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            if HAS_MATRIX_UNIT:
                amx.emit_product(builder, keeps_left, args)
            else:
                paired_dots.emit_product(builder, args)

        count = types.int64
        ahead_type = types.UniTuple(count, 3)
        signature = types.void(
            scratch, count, left, count, panel, count, out, count, types.boolean, ahead_type
        )
        return signature, emit

    return product


# At the matrix unit's pace, only one operand fits the L1 cache, and the other should not push it
# out.
product_keeping_left = _product(keeps_left=True)
product_keeping_panel = _product(keeps_left=False)


def with_panels(function: Callable[..., None]) -> Any:
    """Wrap a kernel as `call(arguments, like)`. The kernel's last argument is the thread's scratch.

    It is compiled only where it can be run: on a CPU with such a unit, and for weights `like`
    bfloat16.
    """

    @intrinsic
    def run(typing: Any, arguments: Any, like: Any) -> Lowering:
        signature = types.void(arguments, like)
        if not HAS_BFLOAT16_DOT or like.dtype != BFLOAT16:
            return signature, lambda *_: None
        callee = typing.resolve_value_type(function)
        inner = typing.resolve_function_type(callee, tuple(map(types.unliteral, arguments)), {})

        def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
            values = cgutils.unpack_tuple(builder, args[0])
            if HAS_MATRIX_UNIT:
                amx.emit_take(builder, values[-1])
            context.get_function(callee, inner)(builder, values)
            if HAS_MATRIX_UNIT:
                amx.emit_release(builder)

        return signature, emit

    return run
