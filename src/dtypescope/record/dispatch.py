"""The dispatch mode that records each op. This is the hot path: it runs thousands of times a step."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from dtypescope.data import Operand
from dtypescope.record import private
from dtypescope.record.op_kinds import MATMULS, OpKind, kind_of
from dtypescope.record.readings import DTYPE_NAMES, MEASURABLE, has_values, sample
from dtypescope.record.sources import LIBRARY
from dtypescope.record.tape import (
    CALL,
    FORWARD,
    INPUTS,
    LOW,
    NODE,
    NONZERO,
    OUTPUTS,
    PHASE,
    SHAPE,
    SOURCE,
    Row,
    Tape,
    shape_of,
    tensors_in,
)

_GRADIENT_SAMPLE = 256


class NodeIndex(dict[int, int]):
    """Autograd's sequence numbers, and the forward op that each belongs to."""

    def find(self, node: Any) -> int | None:
        """A view's node isn't listed, and gets the op that used the view."""
        number = private.sequence_number(node)
        if number in self:
            return self[number]
        step = -1 if type(node).__name__ == "CopySlices" else 1  # made after the in-place op that it stands for
        return next((self[near] for near in range(number, number + 16 * step, step) if near in self), None)


class OpRecorder(private.DispatchMode):  # type: ignore[misc,name-defined]
    supports_higher_order_operators = True

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.sites: dict[int, int] = {}  # op to the Python instruction that called it
        # Numbers are per thread, and on CUDA a reentrant recompute runs on another one.
        self.forward_nodes, self.recompute_nodes = NodeIndex(), NodeIndex()
        self.gradient_samples: list[Tensor] = []
        self.sampled_event: int | None = None
        self.unscaled_backward = False
        self._kinds: dict[int, tuple[OpKind, Any]] = {}
        self._last_site = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # compiled code runs eagerly under a trace, and the wrapper costs time on each op

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        tape = self.tape
        kwargs = kwargs or {}
        with private.without_torch_function():  # it has had its turn, above the dispatcher
            if not tape.recording:
                return func(*args, **kwargs)
            row = None
            try:
                kind = (self._kinds.get(id(func)) or self._kinds.setdefault(id(func), (kind_of(func), func)))[0]
                if not kind.skip:
                    row = self._before(kind, args, kwargs, sys._getframe(1))
            except Exception as fault:
                tape.fault(fault)
            try:
                result = func(*args, **kwargs)
            except BaseException as error:
                if row is not None:
                    tape.saw(error, op=tape.add_row(row), phase=row[PHASE], call=row[CALL], node=row[NODE])
                raise
            if row is not None:
                try:
                    self._after(kind, row, args, result)
                except Exception as fault:
                    tape.fault(fault)
            return result

    def _before(self, kind: OpKind, args: Any, kwargs: Any, frame: FrameType) -> Row | None:
        tape = self.tape
        phase, call = tape.phase, tape.call
        source = node = forward = None
        if kind.special and not self._cuts_graph(kind, args[0], frame):
            return None
        if phase == "backward":
            node, forward = self._backward_place()
            if forward is not None:
                call, source = tape.rows[forward][CALL], tape.rows[forward][SOURCE]
        elif phase == "forward" or phase == "recompute":
            source, self._last_site, clipping = tape.sources.locate(frame)
            if clipping:
                phase = "clip"
                tape.extend_clip()
        elif tape.stages:
            source = tape.stages[-1].event.source

        inputs: list[Operand] = []
        scalars: list[float] = []
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(arg, Tensor):
                inputs.append(tape.operand(arg))
            elif type(arg) is float or type(arg) is int:
                scalars.append(float(arg))
            elif type(arg) is list and arg and type(arg[0]) is not int:
                inputs += [tape.operand(item) for item in arg if isinstance(item, Tensor)]
        grad = torch.is_grad_enabled()
        return [
            kind.name, phase, call, source, tape.region, tuple(inputs), (), (), tuple(scalars), grad,
            None, None, None, None, node, forward,
        ]  # fmt: skip

    def _cuts_graph(self, kind: OpKind, tensor: Tensor, frame: FrameType) -> bool:
        """Whether a `detach` or `item` is someone's own, and not autograd or torch keeping house."""
        sources = self.tape.sources
        # Inside a reentrant checkpoint nothing requires grad yet, but a detach still shows intent.
        matters = tensor.requires_grad or (kind.name == "detach" and self.tape.innermost("checkpoint") is not None)
        if not matters or self.tape.phase not in ("forward", "recompute"):
            return False
        return sources.kind(frame) >= LIBRARY and sources.locate(frame)[1] != self._last_site

    def _backward_place(self) -> tuple[str | None, int | None]:
        node = private.current_node()
        if node is None:
            return None, None
        forward = self.recompute_nodes.find(node) if self.tape.backward_depth > 1 else None
        return type(node).__name__, self.forward_nodes.find(node) if forward is None else forward

    def _after(self, kind: OpKind, row: Row, args: Any, result: Any) -> None:
        tape = self.tape
        index = tape.add_row(row)
        if isinstance(result, Tensor):
            outputs = [result]
        else:
            outputs = tensors_in(result) or (tensors_in(args[0]) if kind.mutates and args else [])
            if not outputs:
                row[OUTPUTS] = ("python",)
                return
        first, phase = outputs[0], row[PHASE]
        row[SHAPE] = shape_of(first)
        row[OUTPUTS] = dtypes = tuple([DTYPE_NAMES[output.dtype] for output in outputs])
        for output, dtype in zip(outputs, dtypes, strict=True):
            block = tape.storages.block(output, dtype, index)
            if block is not None and block.born != index:
                if kind.special:
                    block.cut = index
                elif block.name is None:
                    block.op, block.cut = index, None

        if phase == "forward" or phase == "recompute":
            self.sites[index] = self._last_site
            if any(operand.requires_grad for operand in row[INPUTS]) and torch.is_grad_enabled():
                nodes = self.forward_nodes if phase == "forward" else self.recompute_nodes
                nodes.setdefault(private.next_sequence_number() - 1, index)
        elif phase != "backward" and first.dtype is not torch.float16:
            return  # an optimizer's wide arithmetic is judged by what it does to the weights
        if kind.measure and first.dtype in MEASURABLE and has_values(first):
            if private.count_modes():
                with private.without_modes():
                    self._measure(kind, row, args, first)
            else:
                self._measure(kind, row, args, first)

    def _measure(self, kind: OpKind, row: Row, args: Any, output: Tensor) -> None:
        tape = self.tape
        readings = tape.readings
        row[LOW] = readings.extremes(output)
        if row[PHASE] == "backward":
            if kind.name in MATMULS and output.is_contiguous():
                self.gradient_samples.append(sample(output, _GRADIENT_SAMPLE).clone())
            if self.unscaled_backward and output.dtype is torch.float16:
                row[NONZERO] = readings.keep(torch.count_nonzero(output)), output.numel()
                if kind.is_cast and (origin := row[INPUTS][0].op) is not None and row[FORWARD] is not None:
                    tape.rows[origin][NONZERO] = readings.keep(torch.count_nonzero(args[0])), args[0].numel()
        elif kind.name in ("nll_loss_forward", "nll_loss2d_forward") and has_values(labels := args[1]):
            row[NONZERO] = readings.keep(torch.count_nonzero(labels != args[4])), labels.numel()
