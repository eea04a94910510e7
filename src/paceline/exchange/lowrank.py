"""The exchange for `compression="lowrank"`: the hosts agree on scales, and then sum each matrix's coded factors."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.codecs import BLOCK, LOW_RANK
from paceline.codecs.formats import unrotate
from paceline.codecs.lowrank import LowRankCoder, Matrix
from paceline.codecs.temporaries import in_pieces
from paceline.comm.executor import Task
from paceline.comm.graphs import GraphPool
from paceline.comm.groups import Group, NcclGroup
from paceline.comm.shared_thread import Result, SharedThread
from paceline.exchange.base import Context, Reduced
from paceline.exchange.buckets import Bucket, BucketSlice
from paceline.exchange.coded import CodedAllReduce
from paceline.exchange.compression import GradientSlice

_WARM_UP_ROUNDS = 2  # Random bases would miss most of the first gradient, and Adam would take a full step anyway.
# On a CPU. Each keeps about 12 MB of working memory, so only a large model gets several.
_MOST_THREADS, _MODEL_BYTES_FOR_A_THREAD = 4, 2**26


class _Factors(NamedTuple):
    own: Tensor
    scales: Tensor
    sums: Tensor
    errors: Tensor
    """What the codec left out of this host's share in the sums."""

    def sent(self) -> Tensor:
        """This host's share in the sums. It overwrites `own`."""
        for own, error in in_pieces(self.own.view(-1, BLOCK), self.errors.view(-1, BLOCK)):
            own.sub_(unrotate(error))
        return self.own


class _CapturedSteps:
    """Each slice's step as CUDA graphs, since launching a hundred kernels for each matrix would outlast backward.

    A graph knows its tensors by their addresses, so those that can move are copied in and out.
    """

    def __init__(self, most_values: int, device: torch.device) -> None:
        self._pool = GraphPool(device)
        self._values = torch.empty(most_values, dtype=torch.float32, device=device)
        self._residual_scale, self._all_finite = self._values.new_empty(()), self._values.new_empty(())
        self._tasks: dict[str, dict[bool, list[Task]]] = {}  # by the slice's key, and whether it has new scales

    def __contains__(self, key: str) -> bool:
        return key in self._tasks

    def capture(self, step: Callable[..., None], part: GradientSlice, leaders: NcclGroup) -> None:
        assert part.coding is not None
        coding = part.coding._replace(residual_scale=self._residual_scale, all_finite=self._all_finite)
        fixed = part._replace(values=self._values[: len(part.values)], coding=coding)
        self._tasks[part.key] = {
            rescales: self._pool.capture(partial(step, fixed, rescales=rescales), leaders) for rescales in (True, False)
        }

    def replay(self, part: GradientSlice, *, rescales: bool) -> None:
        assert part.coding is not None
        values = self._values[: len(part.values)].copy_(part.values)
        self._residual_scale.copy_(part.coding.residual_scale)
        self._all_finite.copy_(part.coding.all_finite)
        for task in self._tasks[part.key][rescales]:
            task()
        part.values.copy_(values)
        part.coding.all_finite.copy_(self._all_finite)


class LowRank(CodedAllReduce):
    cuts_buckets = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._coders: dict[str, LowRankCoder] = {}  # by the slice's key
        self._unstarted: set[str] = set()
        self._states: dict[str, list[Tensor]] = {}  # by the parameter's name; views of its coder's, while it has one
        self._captured: _CapturedSteps | None = None
        self._threads: dict[str, SharedThread] = {}  # by the slice's key; none on a GPU

    def select(self, remaining: Set[int]) -> Set[int]:
        return self.context.compression.sent_by(LOW_RANK) & remaining

    def assign(self, slices: Sequence[BucketSlice]) -> None:
        self._coders, self._unstarted, self._captured, self._threads = {}, set(), None, {}
        for piece in slices if self.context.topology.is_leader else ():
            coder = self._coders[piece.key] = self._make_coder(piece.bucket)
            for index, state in zip(piece.bucket.members, coder.states(), strict=True):
                earlier = self._states.get(name := self.context.names[index], [])
                if [tensor.shape for tensor in earlier] == [tensor.shape for tensor in state]:
                    for tensor, values in zip(state, earlier, strict=True):
                        tensor.copy_(values)
                else:
                    self._unstarted.add(piece.key)
                self._states[name] = state
        if self._coders and not self.context.comm.on_gpu:
            model_bytes = sum(piece.values.nbytes for piece in slices)
            count = min(_MOST_THREADS, math.ceil(model_bytes / _MODEL_BYTES_FOR_A_THREAD))
            self._threads = dict(zip(self._coders, cycle(SharedThread("lowrank") for _ in range(count))))
        if self._coders and self.context.comm.uses_nccl:
            self._captured = _CapturedSteps(max(len(piece.values) for piece in slices), self.context.comm.device)

    def own_message(self, piece: BucketSlice, leaders: Group) -> Tensor | None:
        return self._new_message(piece, self._coders[piece.key].blocks, leaders)

    def reduce_across_hosts(self, part: GradientSlice, leaders: Group) -> Reduced:
        """This leaves nothing to gather, since a norm needs all of a matrix's factors."""
        is_first = part.key in self._unstarted
        self._unstarted.discard(part.key)
        rescales = self._coders[part.key].count_step() or is_first
        if self._captured is not None and part.key in self._captured:
            self._captured.replay(part, rescales=rescales)
        else:
            self._step(part, leaders, rescales=rescales, warm_up_rounds=_WARM_UP_ROUNDS if is_first else 0)
            if self._captured is not None:  # That step has started cuBLAS and cuSOLVER, which a capture cannot.
                assert isinstance(leaders, NcclGroup)
                self._captured.capture(self._step, part, leaders)
        return Reduced.everywhere(len(part.values), leaders)

    def state_dict(self) -> dict[str, Any]:
        states = {name: [tensor.to("cpu", copy=True) for tensor in state] for name, state in self._states.items()}
        return {"low_rank": states} if states else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._states = dict(state.get("low_rank", {})) if self.context.compression.name == LOW_RANK else {}

    def _make_coder(self, bucket: Bucket) -> LowRankCoder:
        shapes, treatments = self.context.compression.shapes, self.context.compression.treatments
        matrices = [Matrix(bucket.spans[i].start, *shapes[i].as_matrix(), *treatments[i].ranks) for i in bucket.members]
        return LowRankCoder(matrices, self.context.comm.device)

    def _step(self, part: GradientSlice, leaders: Group, *, rescales: bool, warm_up_rounds: int = 0) -> None:
        assert part.coding is not None and part.residual is not None
        coder, residual, residual_scale = self._coders[part.key], part.residual, part.coding.residual_scale
        reduce_coded = super().reduce_across_hosts

        def compute(function: Callable[[], Result]) -> Result:
            return self._threads[part.key].call(function) if self._threads else function()

        def project(summary: Tensor) -> _Factors:
            own = coder.project(part.values, scales := coder.agree(summary))
            return _Factors(own, scales, own.clone(), torch.zeros_like(own))

        def take_in(factors: _Factors) -> None:
            coder.keep_the_rest(factors.sent(), factors.scales, part.values, residual, residual_scale)
            coder.expand(factors.sums, factors.scales, part.values)

        def sum_factors(*, is_last: bool) -> Tensor:
            """Only the sums outlive this, which leaves room for the work on the bases."""
            leaders.maximise(summary := coder.summarise(measured))
            factors = compute(partial(project, summary))
            coded = part._replace(values=factors.sums, residual=factors.errors)
            reduce_coded(coded, leaders).gather(leaders)
            if is_last:
                compute(partial(take_in, factors))
            return factors.sums

        with torch.autocast(residual.device.type, enabled=False):
            measured = compute(partial(coder.measure, part.values, residual, residual_scale, rescales=rescales))
            for rounds_left in reversed(range(1 + warm_up_rounds)):
                compute(partial(coder.update_bases, sum_factors(is_last=not rounds_left)))
