"""Hopper's intrinsics: TMA, mbarriers, wgmma and stmatrix where Pallas cannot express them.

They are built as those of `simt.intrinsics` are, and each has a twin for the interpreter.
"""

from jmoe.pallas.sm90.ptx.fp8 import FP8_DEPTH, finished, multiply_fp8, multiply_words, word_offsets
from jmoe.pallas.sm90.ptx.fragments import hand_over, load_columns, store_halves, sum_products
from jmoe.pallas.sm90.ptx.mail import (
    COUNTER,
    MESSAGE,
    draw_ticket,
    meet_at_reset,
    post_messages,
    receive_message,
    reset_counter,
)
from jmoe.pallas.sm90.ptx.stores import store_box, wait_for_stores
from jmoe.pallas.sm90.ptx.tiles import (
    BOX_ROWS,
    SWIZZLED,
    arrive_once,
    arrive_when_gathered,
    copy_rows,
    copy_strip,
    fence_async,
    gather_rows,
    mark_last_copy_streamed,
)

__all__ = [
    "BOX_ROWS",
    "COUNTER",
    "FP8_DEPTH",
    "MESSAGE",
    "SWIZZLED",
    "arrive_once",
    "arrive_when_gathered",
    "copy_rows",
    "copy_strip",
    "draw_ticket",
    "fence_async",
    "finished",
    "gather_rows",
    "hand_over",
    "load_columns",
    "mark_last_copy_streamed",
    "meet_at_reset",
    "multiply_fp8",
    "multiply_words",
    "post_messages",
    "receive_message",
    "reset_counter",
    "store_box",
    "store_halves",
    "sum_products",
    "wait_for_stores",
    "word_offsets",
]
