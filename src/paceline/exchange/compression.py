"""The state of compression across steps: its error feedback, and the rows of embeddings that must stay at zero."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.codecs import BLOCK, LOW_RANK, lowrank
from paceline.codecs.codec import CODECS, Codec
from paceline.codecs.residuals import Residuals
from paceline.comm.executor import Work
from paceline.exchange.buckets import Bucket, BucketSlice
from paceline.plan.treatment import FACTOR_CODEC, TensorShape, Treatment

_USE_EVERY_ROW = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
)


class CodecStep(NamedTuple):
    """One step's use of a codec. The scalars are on the device, so that a GPU's host never reads them."""

    codec: Codec
    residual_scale: Tensor
    """What the last step's residuals are multiplied by in this one."""
    all_finite: Tensor
    """Becomes 0 if any average is not finite."""

    def new_message(self, *shape: int) -> Tensor:
        """Room for `shape[-1]` blocks."""
        *rows, blocks = shape
        return torch.empty(*rows, blocks * self.codec.block_bytes, dtype=torch.uint8, device=self.all_finite.device)

    def records(self, message: Tensor, blocks: range) -> Tensor:
        return message[blocks.start * self.codec.block_bytes : blocks.stop * self.codec.block_bytes]

    def encode(self, part: "GradientSlice", records: Tensor) -> None:
        self.codec.encode(part.values, part.residual, self.residual_scale, records)

    def merge(self, messages: Tensor, own: "GradientSlice", records: Tensor) -> None:
        self.codec.merge(messages, own.values, own.residual, self.residual_scale, records)

    def decode(self, records: Tensor, part: "GradientSlice") -> None:
        self.codec.decode(records, part.values, self.all_finite)


class Rows(NamedTuple):
    """Consecutive rows of an embedding, by their place in a slice's values."""

    start: int
    length: int
    width: int

    def view(self, values: Tensor) -> Tensor:
        return values[self.start : self.start + self.length * self.width].view(self.length, self.width)


class GradientSlice(NamedTuple):
    """A slice in one step, with all that is needed to encode it."""

    values: Tensor
    key: str
    priority: int = 0
    coding: CodecStep | None = None
    residual: Tensor | None = None
    embedding_rows: Sequence[Rows] = ()
    host_sum: Work | None = None
    """Set if the host's ranks are already being summed."""

    @property
    def blocks(self) -> int:
        return -(-len(self.values) // BLOCK)

    def part(self, blocks: range) -> "GradientSlice":
        span = slice(blocks.start * BLOCK, blocks.stop * BLOCK)
        return self._replace(values=self.values[span], residual=None if self.residual is None else self.residual[span])


class Compression:
    """One choice of `compression`. Its residuals are what it left out of each gradient, to be sent with later ones.

    They are padded and rotated as the codec has them, and stay with their parameters when the buckets change.
    """

    def __init__(
        self,
        name: str,
        treatments: Sequence[Treatment],
        *,
        shapes: Sequence[TensorShape],
        device: torch.device,
        names: Sequence[str],
        embeddings: Set[int],
        encodes_here: bool,
    ) -> None:
        self.name, self.treatments, self.shapes, self._names = name, treatments, shapes, names
        self._by_method: dict[str, set[int]] = {}
        for index, treatment in enumerate(treatments):
            self._by_method.setdefault(treatment.method, set()).add(index)
        self._codecs = {
            method: CODECS[FACTOR_CODEC if method == LOW_RANK else method]
            for method in self._by_method.keys() - {"none"}
        }
        self.keeps_residuals = any(codec.keeps_residual for codec in self._codecs.values())
        rotated = (self.sent_by(method) for method, codec in CODECS.items() if codec.rotates)
        self._embeddings = embeddings & set().union(*rotated)
        self._encodes_here = encodes_here
        self._steps: dict[str, CodecStep] = {}  # by method
        self._slices: dict[str, tuple[Tensor | None, list[Rows]]] = {}  # residual and rows, by the slice's key
        self._in_use = Residuals()  # by the parameter's name
        self._resting = Residuals()  # those of parameters that are in no slice now, as for an unscaled loss
        self._loss_scale = torch.ones((), dtype=torch.float32, device=device)  # of the step that left the residuals
        self._all_finite = torch.ones_like(self._loss_scale)
        for codec in self._codecs.values():
            codec.prepare(device)

    def sent_by(self, method: str) -> Set[int]:
        """The tensors with that treatment, unless an exchange such as that of factors takes them first."""
        return self._by_method.get(method, frozenset())

    def ratio_of(self, indices: Collection[int]) -> float:
        """How many times smaller those tensors become."""
        whole_bytes = sum(self.shapes[index].values * self.shapes[index].value_bytes for index in indices)
        return max(1.0, whole_bytes / max(1, sum(self.treatments[index].sent_bytes for index in indices)))

    def assign(self, slices: Sequence[BucketSlice]) -> None:
        """These are the slices to send from now on."""
        coded = dict.fromkeys(piece.bucket for piece in slices if self._method_of(piece) != "none")
        residuals = self._place(list(coded)) if self.keeps_residuals and self._encodes_here else {}
        self._slices = {
            piece.key: (
                residuals[piece.bucket][piece.span] if piece.bucket in residuals else None,
                find_rows(piece, self._embeddings),
            )
            for piece in slices
        }

    def begin_step(self, loss_scale: Tensor | None) -> None:
        """The last step's exchange must be over. If it overflowed, its update was skipped, and its residuals go too."""
        if self._codecs:
            scale = torch.ones_like(self._loss_scale) if loss_scale is None else loss_scale.to(self._loss_scale)
            residual_scale = (self._all_finite * scale / self._loss_scale).nan_to_num(0, 0, 0)
            self._loss_scale, self._all_finite = scale, torch.ones_like(scale)
            self._steps = {
                method: CodecStep(codec, residual_scale, self._all_finite) for method, codec in self._codecs.items()
            }

    def prepare(self, piece: BucketSlice) -> GradientSlice:
        coding = self._steps.get(self._method_of(piece)) if self._steps else None
        return GradientSlice(piece.values, piece.key, piece.priority, coding, *self._slices[piece.key])

    def state_dict(self) -> dict[str, Any]:
        named = zip(self._names, self.treatments, strict=True)
        return {
            "values": self._in_use.state_dict(),
            "resting": self._resting.state_dict(),
            "other_methods": {name: method for name, (method, *_) in named if method != self.name},
            "loss_scale": float(self._loss_scale),
            "healthy": float(self._all_finite),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Call before `assign`. Returns whether any residual was dropped, because another method had left it."""
        named, saved_methods = zip(self._names, self.treatments, strict=True), state.get("other_methods", {})
        alike = {name for name, (method, *_) in named if method == saved_methods.get(name, self.name)}
        for residuals, saved in (self._in_use, state["values"]), (self._resting, state.get("resting", {})):
            residuals.load_state_dict({name: saved[name] for name in saved if name in alike})
        self._loss_scale.fill_(state["loss_scale"])
        self._all_finite.fill_(state["healthy"])
        return len(alike) < len(self._names)

    def _method_of(self, piece: BucketSlice) -> str:
        return self.treatments[piece.bucket.members[0]].method

    def _place(self, buckets: Sequence[Bucket]) -> dict[Bucket, Tensor]:
        """For each bucket, a flat residual that matches it value for value, and from now on holds its members'."""
        unscale = (self._all_finite / self._loss_scale).nan_to_num(0, 0, 0)
        for name in self._in_use.keys() - {self._names[index] for bucket in buckets for index in bucket.members}:
            self._resting[name] = self._in_use.pop(name).to(unscale) * unscale
        placed = {}
        for bucket in buckets:
            dtype = lowrank.RESIDUAL_TYPE if bucket.members[0] in self.sent_by(LOW_RANK) else torch.float32
            flat = placed[bucket] = torch.zeros_like(bucket.real, dtype=dtype)
            for index, span in bucket.spans.items():
                if (name := self._names[index]) in self._in_use:
                    flat[span] = self._in_use[name]
                elif name in self._resting:
                    flat[span] = self._resting.pop(name).to(self._loss_scale) * self._loss_scale
                self._in_use[name] = flat[span]
        return placed


def shape_of(tensor: Tensor) -> TensorShape:
    if tensor.is_complex():
        return TensorShape([2 * tensor.numel()], tensor.itemsize // 2)
    # A bucket has the strides of a dense copy.
    strides = torch.empty_like(tensor, device="meta").stride()
    outermost_first = sorted(range(tensor.dim()), key=strides.__getitem__, reverse=True)
    return TensorShape([tensor.shape[dim] for dim in outermost_first], tensor.itemsize)


def find_rows(piece: BucketSlice, embeddings: Collection[int]) -> list[Rows]:
    rows = []
    for index in filter(embeddings.__contains__, piece.bucket.members):
        values, start = piece.bucket.views[index], piece.bucket.spans[index].start
        if values.is_contiguous() and not values.is_complex():
            rows += _rows_within(start, start + values.numel(), values.shape[-1], piece.span)
    return rows


def find_embeddings(tensors: Sequence[Tensor], modules: Iterable[nn.Module]) -> set[int]:
    """The tensors of which a step may use only some rows: embeddings, and any other matrix outside a dense layer."""
    dense, embedded = set[int](), set[int]()
    for module in modules:
        if isinstance(module, _USE_EVERY_ROW):
            dense.update(map(id, module.parameters(recurse=False)))
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            embedded.update(map(id, module.parameters(recurse=False)))
    dense -= embedded
    return {
        i for i, tensor in enumerate(tensors) if id(tensor) not in dense and tensor.dim() in (2, 3) and tensor.numel()
    }


def _rows_within(start: int, stop: int, width: int, span: slice) -> list[Rows]:
    """The rows of a matrix at `start:stop` that lie in `span`. Part of a row at either edge counts as a short row."""
    first, last = max(start, span.start), min(stop, span.stop)
    if first >= last:
        return []
    head = min((start - first) % width, last - first)
    whole, tail = divmod(last - first - head, width)
    runs = [(first, 1, head), (first + head, whole, width), (last - tail, 1, tail)]
    return [Rows(at - span.start, length, size) for at, length, size in runs if length and size]
